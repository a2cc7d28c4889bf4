"""What the Rust threads do with a column of image files, and normalising the result."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shmstream._columns._operations import Operation
from shmstream._util import _arguments
from shmstream.errors import ConfigError

Size = int | tuple[int, int]
Bounds = tuple[float, float]

_MAX_SIDE = 8192


@dataclass(frozen=True)
class DecodeImage(Operation):
    """With `shorter_side` it crops the centre, and with `bounds` a random part."""

    name = "decode_image"

    size: tuple[int, int]
    flip: float
    shorter_side: int | None = None
    # Of the scale and the ratio.
    bounds: tuple[Bounds, Bounds] | None = None


@dataclass(frozen=True)
class RandomResizedCrop:
    """A random part of the image, as torchvision chooses it, resized.

    Args:
        size: One side of the output, or its height and width.
        scale: The least and the most of the image's area.
        ratio: The least and the most width over height.
        flip: The chance of a mirror image.
    """

    size: Size
    scale: Bounds = (0.08, 1.0)
    ratio: Bounds = (3 / 4, 4 / 3)
    flip: float = 0.0

    def _operation(self) -> DecodeImage:
        bounds = _bounds("scale", self.scale), _bounds("ratio", self.ratio)
        return DecodeImage(_size(self.size), _chance(self.flip), bounds=bounds)


@dataclass(frozen=True)
class CenterCrop:
    """The middle of the image, once its shorter side has been resized.

    Args:
        size: One side of the output, or its height and width.
        resize: The shorter side's length before the crop. By default, the output's longer side.
        flip: The chance of a mirror image.
    """

    size: Size
    resize: int | None = None
    flip: float = 0.0

    def _operation(self) -> DecodeImage:
        size = _size(self.size)
        side = _arguments.optional_integer("resize", self.resize, max(size), _MAX_SIDE)
        return DecodeImage(size, _chance(self.flip), side or max(size))


@dataclass(frozen=True)
class Resize:
    """All of the image, stretched.

    Args:
        size: One side of the output, or its height and width.
        flip: The chance of a mirror image.
    """

    size: Size
    flip: float = 0.0

    def _operation(self) -> DecodeImage:
        return DecodeImage(_size(self.size), _chance(self.flip))


ImageChoice = RandomResizedCrop | CenterCrop | Resize


class Normalize:
    """A `device_transform` that makes bytes `(x / 255 - mean) / std`. The defaults are ImageNet's.

    Args:
        column: The images' key or place in the batch. `None` if the batch is only the images.
        mean: For each channel.
        std: For each channel.
        dtype: Of the result.
    """

    def __init__(
        self,
        column: str | int | None = "image",
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if len(mean) != len(std) or not all(std):
            raise ConfigError(
                f"std must be as long as mean and hold no zero, not {_arguments.shown(std)}"
            )
        self._column, self._dtype = column, dtype
        terms = [[-m / s for m, s in zip(mean, std, strict=True)], [1 / 255 / s for s in std]]
        self._terms = torch.tensor(terms)[:, :, None, None]

    def __call__(self, batch: Any) -> Any:
        images = batch if self._column is None else batch[self._column]
        if images.dtype != torch.uint8:
            raise ConfigError(
                f"Normalize takes uint8 images, not {images.dtype} ones, whose range it cannot "
                "know: leave the images as bytes, or use torchvision's Normalize"
            )
        if images.ndim < 3 or len(self._terms[0]) not in (1, images.shape[-3]):
            raise ConfigError(
                f"Normalize takes images of ({len(self._terms[0])}, height, width), one channel "
                f"for each mean, but these have the shape {tuple(images.shape)}"
            )
        self._terms = self._terms.to(images.device)
        normal = torch.addcmul(self._terms[0], images, self._terms[1]).to(self._dtype)
        if self._column is None:
            return normal
        batch[self._column] = normal
        return batch


def as_tensors(columns: Iterable[str], sample: dict[str, Any]) -> dict[str, Any]:
    """For a user's code. torchvision's transforms would pass over a NumPy array in silence."""
    # They also pass over all of a sample's tensors but the first, unless those are marked.
    marked = getattr(sys.modules.get("torchvision.tv_tensors"), "Image", torch.as_tensor)
    for name in sample.keys() & columns:
        if isinstance(sample[name], np.ndarray):
            sample[name] = marked(torch.from_numpy(sample[name]))
    return sample


def image_operations(images: Mapping[str, ImageChoice] | None) -> dict[str, DecodeImage]:
    if not isinstance(images, Mapping | None) or not all(
        isinstance(choice, ImageChoice) for choice in (images or {}).values()
    ):
        raise ConfigError(
            "images must map columns to shmstream's RandomResizedCrop, CenterCrop or Resize, not "
            f"be {_arguments.shown(images)}"
        )
    return {str(name): choice._operation() for name, choice in (images or {}).items()}


def _size(size: Size) -> tuple[int, int]:
    pair = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    height, width = (_arguments.integer("size", side, 1, _MAX_SIDE) for side in pair)
    return height, width


def _chance(flip: float) -> float:
    if not (isinstance(flip, int | float) and not isinstance(flip, bool) and 0 <= flip <= 1):
        raise ConfigError(
            f"flip must be a chance from 0 to 1, such as 0.5, not {_arguments.shown(flip)}"
        )
    return flip


def _bounds(name: str, pair: Bounds) -> Bounds:
    if not (isinstance(pair, Sequence) and len(pair) == 2 and 0 < pair[0] <= pair[1] < math.inf):
        raise ConfigError(f"{name} must be a positive least and most, not {_arguments.shown(pair)}")
    return pair[0], pair[1]
