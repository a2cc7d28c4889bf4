"""Whether two calls make the same data, as far as their functions and values can show it.

A digest covers a function's code and all that it can reach: its closure, its globals, the functions
that it calls, and objects with their classes. It is certain only if nothing among those can read a
file, the environment or anything else from outside. What is not known to be harmless is a doubt.
"""

import argparse
import builtins
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import marshal
import os
import re
import types
from typing import Any

import numpy as np
import torch

from shmstream._dataset._reading import Reading
from shmstream._util import _references
from shmstream.errors import ConfigError, ShmStreamError

_MAX_DEPTH = 100
_SCALARS = {type(None), bool, int, float, complex, str, bytes, bytearray, types.EllipsisType}
# Their `repr` says all about them.
_LITERALS = (
    range,
    slice,
    decimal.Decimal,
    fractions.Fraction,
    np.dtype,
    torch.dtype,
    datetime.date,
    datetime.time,
    datetime.timedelta,
)
_CODE = (
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    type,
    np.ufunc,
    type(np.concatenate),
)
_RECORDS = (argparse.Namespace, types.SimpleNamespace)
# The modules whose functions and classes depend only on their arguments, apart from `_IMPURE`.
_PURE_MODULES = re.compile(
    r"builtins|_?(abc|bisect|collections(\.abc)?|decimal|functools|hashlib|heapq|operator|struct)"
    r"|base64|copy|enum|fractions|itertools|json|math|re|string|typing|unicodedata"
    r"|numpy(\.(_?core|fft|lib|linalg)\b.*)?|torch(\.functional|\.utils\.data\.dataset)?"
)
_IMPURE = re.compile(
    r"open.*|input|eval|exec|globals|__import__|id|hash|.*load|loadtxt|.*from_?(file|txt|regex)"
    r"|memmap|DataSource|.*Storage|.*empty.*|.*seed|.*rng_state|get_.*|is_.*_(enabled|available)"
    r"|rand.*|normal|bernoulli|binomial|multinomial|poisson|.*dropout.*|Generator"
)
# Attributes that lead out of a harmless value, or fill a tensor from the global generator.
_IMPURE_ATTRIBUTES = re.compile(
    r"__(globals|builtins|subclasses)__|now|utcnow|today|from_file|bernoulli_?|multinomial"
    r"|(normal|uniform|random|exponential|cauchy|geometric|log_normal)_"
)
# Attributes that count although no code names them. Hugging Face's datasets have the last.
_IMPLIED_NAMES = ("", "__call__", "__getitem__", "__iter__", "__len__", "__next__", "_fingerprint")
# Python's own notes on a class.
_CLASS_NOTES = re.compile(
    r"_abc_impl|__(annotat\w+|dataclass_\w+|dict|doc|firstlineno|module|orig_bases|parameters"
    r"|slotnames|weakref)__"
)


def version(value: Any) -> str | None:
    """The user's `version=`."""
    if value == "" or isinstance(value, bool) or not isinstance(value, str | int | None):
        raise ConfigError(f"version must be some text or an integer, not {type(value).__name__}")
    return None if value is None else str(value)


def certain_digest(value: Any, keyword: str) -> str:
    """Equal digests mean equal data. It raises if that cannot be promised."""
    return _Digest(keyword).of(value).hex()


def likeness(value: Any) -> str:
    """Different digests may mean different data. Equal ones promise nothing."""
    return _Digest(None).of(value).hex()


def stored_data(dataset: Reading) -> list[Any]:
    """Plain data that differs if the dataset's files or its choice among them do."""
    source = dataset._core.selected
    shards = source.shards
    # A fingerprint only samples the content. A stamp has the sizes and times of all files, or the
    # hash and the time of the index.
    stamps = [stamp[:2] for stamp in shards.reader.stamps]
    files = [(w.files.format, w.files.block_size, w.files.dtype) for w in shards.locations]
    widened = sorted(shards.column_options.dtypes.items())
    options = [shards.columns, shards.keeps_encoded, shards.sample_info, widened]
    return [source.fingerprints, stamps, files, options]


class _Digest:
    """With a `keyword`, the first doubt raises. Without one, doubtful values count by type."""

    def __init__(self, keyword: str | None) -> None:
        self._keyword = keyword
        # The values that have been met, with their digests. They are kept so that ids stay unique.
        self._known: dict[int, tuple[Any, bytes]] = {}
        self._depth = 0
        # The names in the code that has been met.
        self._names = set(_IMPLIED_NAMES)
        # The attributes that were left out because no code so far names them.
        self._unnamed: list[tuple[str, Any]] = []

    def of(self, value: Any) -> bytes:
        digests = [self._digest(value, "")]
        while named := [pair for pair in self._unnamed if self._is_named(pair[0])]:
            self._unnamed = [pair for pair in self._unnamed if not self._is_named(pair[0])]
            digests += [name.encode() + self._digest(each, name) for name, each in named]
        return _hash(*digests)

    def _is_named(self, attribute: str) -> bool:
        # A property often keeps its value under its own name with an underscore.
        return attribute in self._names or attribute.removeprefix("_") in self._names

    def _doubt(self, reason: str) -> list[Any]:
        if self._keyword is not None:
            raise ConfigError(
                f"{self._keyword}= cannot tell whether this call makes the same data as another, "
                f"because it uses {reason}: pass version=, such as version='1', and change that "
                "whenever the data would change"
            )
        return []

    def _digest(self, value: Any, name: str) -> bytes:
        kind = type(value)
        if kind in _SCALARS:
            return _hash(_marshalled(value))
        if id(value) not in self._known:
            # What refers back to it gets its place in the walk.
            self._known[id(value)] = value, b"%d" % self._depth
            self._depth += 1
            digests = [self._digest(part, name) for part in self._parts_or_doubt(value, name)]
            self._depth -= 1
            self._known[id(value)] = value, _hash(kind.__qualname__.encode(), *digests)
        return self._known[id(value)][1]

    def _parts_or_doubt(self, value: Any, name: str) -> list[Any]:
        if self._depth > _MAX_DEPTH:
            return self._doubt(f"values that are nested more than {_MAX_DEPTH} deep")
        try:
            return self._parts(value, name)
        except ShmStreamError:
            raise
        # Proxies and lazy objects raise all kinds of errors when they are looked at.
        except Exception:
            return self._doubt(_object_of(value, name))

    def _parts(self, value: Any, name: str) -> list[Any]:
        """The values that it is made of. `name` is how code refers to it, if that is known."""
        if isinstance(value, _CODE):
            return self._code_parts(value, name)
        if isinstance(value, Reading):
            if value._runs_python_per_sample() or value._core.selected.shards.column_options.images:
                self._doubt("a dataset that transforms its samples")
            return stored_data(value)
        if isinstance(value, os.PathLike):
            return [*self._doubt("a path, whose files may change"), os.fspath(value)]
        content = self._content(value, name)
        if not _references.is_library(type(value)) or isinstance(value, _RECORDS):
            return [type(value), *(content or []), *self._attributes(value)]
        if content is None:
            return [*self._doubt(_object_of(value, name)), *self._attributes(value)]
        # A library's container may hold more than its items.
        if isinstance(value, dict | list | np.ndarray) and getattr(value, "__dict__", None):
            self._doubt(_object_of(value, name))
        return content

    def _content(self, value: Any, name: str) -> list[Any] | None:
        """Of the built-in types and those like them."""
        if isinstance(value, list | tuple | collections.deque):
            # One call instead of one for each item, for long lists of inputs.
            is_flat = _SCALARS.issuperset(map(type, value))
            return [_marshalled(list(value))] if is_flat else list(value)
        if isinstance(value, dict | types.MappingProxyType):
            default = value.default_factory if isinstance(value, collections.defaultdict) else None
            return [list(value), list(value.values()), default]
        if isinstance(value, set | frozenset):
            return sorted(self._digest(item, name) for item in value)
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.memmap):
            flat = np.ascontiguousarray(value).reshape(-1)
            items = flat.tolist() if flat.dtype.hasobject else _hash(flat.view(np.uint8).data)
            return [value.dtype, value.shape, items]
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.device.type != "cpu":
                return None
            stored = value.detach().contiguous().reshape(-1).view(torch.uint8)
            return [value.dtype, tuple(value.shape), stored.numpy()]
        if isinstance(value, _LITERALS):
            return [repr(value)]
        for kind in (int, float, str, bytes):
            if isinstance(value, kind):
                return [kind.__repr__(value)]
        for kind, names in _FIELDS:
            if isinstance(value, kind):
                return [getattr(value, each) for each in names]
        return None

    def _attributes(self, value: Any) -> list[Any]:
        if isinstance(value, enum.Enum):
            return []
        state = object.__getstate__(value)
        own, slots = state if isinstance(state, tuple) else (state, None)
        attributes = sorted({**(own or {}), **(slots or {})}.items(), key=lambda pair: pair[0])
        if self._keyword is not None:
            return attributes
        # Such as a trainer or a rank, which would keep the ranks of a job apart for nothing.
        self._unnamed += attributes
        return []

    def _code_parts(self, value: Any, name: str) -> list[Any]:
        module = _references.module_of(value)
        own_name = getattr(value, "__name__", "")
        if isinstance(value, types.ModuleType):
            return [*self._doubt(f"the module {module}"), module]
        owner = getattr(value, "__self__", None)
        if isinstance(value, types.BuiltinFunctionType) and not (
            owner is None or isinstance(owner, types.ModuleType)
        ):
            return [owner, own_name]
        if _references.is_library(value):
            if not _is_pure(value, module, own_name):
                self._doubt(name or f"{module}.{own_name}")
            if not isinstance(value, types.FunctionType):
                return [module, own_name]
            self._names.update(value.__code__.co_names)
            return [module, own_name, *_references.bound_values(value)[2:]]
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            return self._class_parts(value)
        return self._doubt(name or own_name)

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        for code in _references.codes_in(function.__code__):
            self._names.update(code.co_names)
            for attribute in filter(_IMPURE_ATTRIBUTES.fullmatch, code.co_names):
                self._doubt(attribute)
        for module in _references.imports(function):
            self._doubt(f"an import of {module} as it runs")
        used = [self._digest(value, name) for name, value in _references.global_values(function)]
        return [function.__code__, *_references.bound_values(function), vars(function), used]

    def _class_parts(self, kind: type) -> list[Any]:
        members = [pair for pair in vars(kind).items() if not _CLASS_NOTES.fullmatch(pair[0])]
        if issubclass(kind, enum.Enum):
            members = [pair for pair in members if not re.fullmatch(r"_[a-z]\w*_", pair[0])]
            members.append(("", [(each.name, each.value) for each in kind]))
        else:
            members = [pair for pair in members if not _is_made_from_fields(pair[1])]
        if dataclasses.is_dataclass(kind):
            fields = dataclasses.fields(kind)
            defaults = (d for field in fields for d in (field.default, field.default_factory))
            members.append(("", [field.name for field in fields]))
            members.append(("", [each for each in defaults if each is not dataclasses.MISSING]))
        if self._keyword is None:
            self._unnamed += members
            members = []
        return [kind.__qualname__, kind.__bases__, *members]


# The attributes that make up the objects of some built-in classes.
_FIELDS: list[tuple[Any, tuple[str, ...]]] = [
    (types.CodeType, ("co_code", "co_consts", "co_names", "co_varnames", "co_exceptiontable")),
    (types.MethodType, ("__func__", "__self__")),
    (functools.partial, ("func", "args", "keywords")),
    (type(functools.cache(len)), ("__wrapped__",)),
    (functools.cached_property, ("func",)),
    (staticmethod | classmethod, ("__func__",)),
    (property, ("fget", "fset")),
    (types.MemberDescriptorType, ("__name__",)),
    (types.MethodDescriptorType | types.WrapperDescriptorType, ("__objclass__", "__name__")),
    (re.Pattern, ("pattern", "flags")),
    (enum.Enum, ("name", "value")),
]


def _is_pure(value: Any, module: str, name: str) -> bool:
    # Extensions that state no module seem to be of this one.
    if module == "builtins" and getattr(builtins, name, None) is not value:
        return False
    return bool(_PURE_MODULES.fullmatch(module)) and not _IMPURE.fullmatch(name)


def _is_made_from_fields(member: Any) -> bool:
    """Whether `dataclass` or `namedtuple` has added it to its class."""
    function = getattr(member, "__func__", member)
    if not isinstance(function, types.FunctionType):
        return type(member).__name__ == "_tuplegetter"
    home = function.__globals__.get("__name__", "")
    return "__create_fn__" in function.__code__.co_qualname or bool(
        re.fullmatch(r"collections|dataclasses|reprlib|namedtuple_\w+", home)
    )


def _object_of(value: Any, name: str) -> str:
    return f"an object of the class {type(value).__qualname__}" + (name and f", through {name}")


def _marshalled(value: Any) -> bytes:
    # Later versions of the format depend on which objects are shared.
    return marshal.dumps(value, 2)


def _hash(*pieces: Any) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(b"%d:" % len(piece))
        digest.update(piece)
    return digest.digest()[:16]
