"""The values that a function can reach, found without running it."""

import builtins
import contextlib
import dis
import functools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def module_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    name = getattr(value, "__module__", None)
    return name if isinstance(name, str) else type(value).__module__


def is_library(value: Any) -> bool:
    """Whether a module, class or function comes with Python or is installed."""
    # A decorator's wrapper bears the module of what it wraps.
    is_function = isinstance(value, types.FunctionType)
    name = value.__globals__.get("__name__", "") if is_function else module_of(value)
    package = name.partition(".")[0]
    if package == "__main__":
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    if file is None:
        return package in sys.stdlib_module_names
    return package == "shmstream" or os.path.realpath(file).startswith(_library_directories())


@functools.cache
def _library_directories() -> tuple[str, ...]:
    paths = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths)


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def bound_values(function: types.FunctionType) -> list[Any]:
    """Its defaults, and what its closure holds."""
    values: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        # A variable that has no value yet.
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    return values


def global_values(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals and built-ins that it names, followed through modules as in `np.linalg.norm`."""
    scope = vars(builtins) | function.__globals__
    for code in codes_in(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in _LOADS and step.argval in scope:
                name, value = step.argval, scope[step.argval]
                for later in map(steps.__getitem__, range(at + 1, len(steps))):
                    is_module = isinstance(value, types.ModuleType)
                    if not (is_module and later.opname in _ATTRIBUTE_LOADS):
                        break
                    if not hasattr(value, later.argval):
                        break
                    name, value = f"{name}.{later.argval}", getattr(value, later.argval)
                yield name, value


def imports(function: types.FunctionType) -> list[str]:
    """The modules that it imports as it runs."""
    steps = (step for code in codes_in(function.__code__) for step in dis.get_instructions(code))
    return [step.argval for step in steps if step.opname == "IMPORT_NAME"]
