"""`persist`, `use_checkpoint` and a resumed `convert` never give another call's data."""

import collections
import dataclasses
import enum
import functools
import json
import os
import re
import sys
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from support import write

from shmstream import StreamingDataset, optimize
from shmstream._dataset import _sameness
from shmstream.cli import main
from shmstream.errors import ConfigError, OutputExistsError

from_generator = functools.partial(StreamingDataset.from_generator, name="data")

# Each defines `fn`, which gives `[N]`.
PROGRAMS = [
    "fn = lambda: [N]",
    "value = N\nfn = lambda: [value]",
    "def helper(): return N\nfn = lambda: [helper()]",
    "@functools.cache\ndef helper(): return N\nfn = lambda: [helper()]",
    "def make(values): return lambda: values[-1:]\nfn = make([0] * 5000 + [N])",
    "fn = functools.partial(lambda d: [d['a'][0]], {'a': [N]})",
    "def fn(n=N): yield n",
    "def fn(depth=3): return fn(depth - 1) if depth else [N]",
    "values = {N}\nfn = lambda: sorted(values)",
    "values = np.array([0] * 5000 + [N])\nfn = lambda: [int(np.sum(values))]",
    "values = torch.tensor(N)\nfn = lambda: [torch.abs(values).item()]",
    "class A:\n def __init__(s, n): s.n = n\n def get(s): return [s.n]\nfn = A(N).get",
    "class A:\n __slots__ = 'n',\n def __call__(s): return [s.n]\nfn = A()\nfn.n = N",
    "class A:\n n = N\nclass B(A):\n @classmethod\n def get(c): return [c.n]\nfn = B.get",
    "class A:\n @property\n def n(s): return N\na = A()\nfn = lambda: [a.n]",
    "@dataclasses.dataclass\nclass A:\n n: list = dataclasses.field(default_factory=lambda: [N])\n"
    "fn = lambda: A().n",
    "class A(typing.NamedTuple):\n n: int\na = A(N)\nfn = lambda: [a.n]",
    "class A(enum.Enum):\n X = N\nfn = lambda: [A.X.value]",
    "counts = collections.defaultdict(lambda: N)\nfn = lambda: [counts.default_factory()]",
    "pattern = re.compile('N')\nfn = lambda: [int(pattern.pattern)]",
]


def function_of(program, number=1):
    modules = (collections, dataclasses, enum, functools, os, re, torch, typing)
    scope = {"__name__": "__main__", "np": np, "Path": Path} | {m.__name__: m for m in modules}
    exec(re.sub(r"\bN\b", str(number), program), scope)
    return scope["fn"]


@pytest.mark.parametrize("program", PROGRAMS, ids=range(len(PROGRAMS)))
def test_persist_tells_the_same_call_from_another(tmp_path, program):
    for _ in range(2):
        assert list(from_generator(function_of(program), persist=tmp_path / "p")) == [1]
    with pytest.raises(OutputExistsError, match="another function"):
        from_generator(function_of(program, 2), persist=tmp_path / "p")
    # What the ranks of a job compare.
    one, same, other = (_sameness.likeness(function_of(program, n)) for n in (1, 1, 2))
    assert one == same != other


def test_another_process_finds_the_same_digests(run):
    program = """
        from shmstream._dataset import _sameness
        from test_sameness import PROGRAMS, function_of

        sets = "words = set('abcdef')\\nfn = lambda w: w in {'x', 'y', 'z'} or w in words"
        for program in [*PROGRAMS, sets]:
            fn = function_of(program)
            print(_sameness.certain_digest(fn, ""), _sameness.likeness(fn))
    """
    assert run(program, PYTHONHASHSEED="1") == run(program, PYTHONHASHSEED="2")


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("fn = lambda: [open('a').read()]", "open"),
        ("fn = lambda: [Path('a').read_text()]", "Path"),
        ("path = Path('a')\nfn = lambda: [path.read_text()]", "a path"),
        ("fn = lambda: [os.environ['A']]", "_Environ"),
        ("fn = lambda: np.load('a')", "np.load"),
        ("fn = lambda: np.random.rand(3)", "np.random.rand"),
        ("fn = lambda: torch.randn(3)", "torch.randn"),
        ("fn = lambda: torch.ones(3).normal_()", "normal_"),
        ("fn = lambda: getattr(np, 'load')('a')", "the module numpy"),
        ("def fn():\n import glob\n return glob.glob('*')", "import of glob"),
        ("items = iter([1])\nfn = lambda: items", "list_iterator"),
        ("deep = []\nfor _ in range(5000): deep = [deep]\nfn = lambda: deep", "nested"),
    ],
    ids=range(12),
)
def test_what_cannot_be_known_needs_a_version(tmp_path, program, cause):
    with pytest.raises(ConfigError, match=f"{cause}.*pass version="):
        from_generator(function_of(program), persist=tmp_path / "p")
    with pytest.raises(ConfigError, match=f"{cause}.*pass version="):
        optimize(function_of(program), [1], tmp_path / "p", use_checkpoint=True)
    assert not (tmp_path / "p").exists()


def test_a_version_stands_for_the_function_but_not_for_the_name(tmp_path):
    persisted = functools.partial(from_generator, persist=tmp_path / "p")
    assert list(persisted(lambda: [os.getpid() * 0], version=1)) == [0]
    assert list(persisted(pytest.fail, version="1")) == [0]
    for options, problem in [
        ({"version": 2}, "holds version '1'"),
        ({}, "states none"),
        ({"version": 1, "name": "other"}, "under the name 'data'"),
    ]:
        with pytest.raises(OutputExistsError, match=problem):
            persisted(lambda: [0], **options)
    write(tmp_path / "p", {"value": "int"}, [{"value": 5}], exist_ok=True)
    with pytest.raises(OutputExistsError, match="has replaced"):
        persisted(lambda: [0], version=1)


@pytest.mark.parametrize("builder", ["0.1.0", "another Python"])
def test_data_whose_function_cannot_be_compared_opens_with_the_version_it_names(tmp_path, builder):
    persisted = functools.partial(from_generator, lambda: [1], persist=tmp_path / "p")
    persisted()
    description = json.loads((path := tmp_path / "p/generator.json").read_text())
    old = {"code": "0123456789abcdef", "python": sys.implementation.cache_tag}
    old["structure"] = description["structure"]
    path.write_text(json.dumps(old if builder == "0.1.0" else description | {"python": "other"}))
    with pytest.raises(OutputExistsError, match="cannot be compared") as refusal:
        persisted()
    assert list(persisted(version=re.search(r"version='(\w+)'", str(refusal.value))[1])) == [1]


def test_ranks_share_what_they_build_only_if_what_the_function_names_is_equal():
    class Module:
        def __init__(self, split, rank):
            self.split, self.rank = split, rank

        def samples(self):
            return [self.split]

    first, second, third = (
        _sameness.likeness(Module(*given).samples) for given in [("a", 0), ("a", 1), ("b", 1)]
    )
    assert first == second != third


def interrupted(inputs, out, **options):
    """Writes a first part, and fails on the next."""
    options |= {"use_checkpoint": True, "num_workers": 0, "verbose": False}
    with pytest.raises(ZeroDivisionError):
        optimize(lambda n: 6 // n, inputs, out, **options)


@pytest.mark.parametrize("options", [{}, {"version": "1"}], ids=str)
def test_a_checkpoint_is_of_its_inputs(tmp_path, options):
    inputs = [1] * 2000 + [0] + [1] * 2000
    interrupted(inputs, out := tmp_path / "d", **options)
    written = (out / "part-00000/index.json").stat().st_ino
    interrupted(inputs, out, **options)
    assert (out / "part-00000/index.json").stat().st_ino == written
    with pytest.raises(OutputExistsError, match="other work"):
        interrupted([*inputs[:-1], 2], out, **options)


def test_with_a_version_a_mended_function_goes_on_and_another_version_starts_again(tmp_path):
    for version, expected in [("1", [6, 0]), ("2", [1, 0])]:
        interrupted([1, 0], out := tmp_path / version, version="1", mode="overwrite")
        optimize(int, [1, 0], out, use_checkpoint=True, version=version, mode="overwrite")
        assert list(StreamingDataset(out)) == expected


def test_a_checkpoint_is_of_its_input_datasets_version(tmp_path):
    def source(values):
        optimize(int, values, tmp_path / "in", mode="overwrite", num_workers=0)
        return StreamingDataset(tmp_path / "in")

    interrupted(source([1, 0]), tmp_path / "d")
    interrupted(StreamingDataset(tmp_path / "in"), tmp_path / "d")
    with pytest.raises(OutputExistsError, match="other work"):
        interrupted(source([2, 0]), tmp_path / "d")


def test_convert_does_not_go_on_from_a_source_that_was_edited(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def source(value):
        rows = ({"n": value if n == 1000 else 0} for n in range(5000))
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        os.utime(tmp_path / "a.jsonl", (value, value))

    command = ["convert", str(tmp_path / "a.jsonl"), str(tmp_path / "d")]
    source(1)
    with monkeypatch.context() as patch:
        patch.setattr("shmstream._writing._merge.Root.merged", interrupt)
        assert main(command) == 130
    source(2)
    with pytest.raises(SystemExit, match="other work"):
        main(command)
    main([*command, "--overwrite"])
    assert StreamingDataset(tmp_path / "d")[1000] == {"n": 2}
