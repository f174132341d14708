"""Finding a user's function by the name on a command line, and saying how it failed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

Function = Callable[..., Any]


def _is_installed(file: str) -> bool:
    return file.startswith((sys.prefix, sys.base_prefix, str(Path(__file__).parents[1])))


def _forget_namesakes(folder: str) -> None:
    """`old/` and `new/` may each have a `kernels.py`, and import would give the first for both."""
    for found in pkgutil.iter_modules([folder]):
        file, own = getattr(sys.modules.get(found.name), "__file__", None), Path(folder, found.name)
        if (
            file
            and not _is_installed(file)
            and Path(file).parent != (own if found.ispkg else own.parent)
        ):
            for name in [it for it in sys.modules if it.partition(".")[0] == found.name]:
                del sys.modules[name]


def find(name: str) -> Function:
    """MODULE:FUNCTION, as `python -m` would find the module. It may also be a .py file."""
    module, colon, attribute = name.strip().rpartition(":")
    if not (module and colon and attribute):
        raise ValueError(f"a function is named as MODULE:FUNCTION, got {name!r}")
    folder = os.getcwd()
    if module.endswith(".py") or os.sep in module:
        path = Path(os.path.abspath(os.path.expanduser(module)))
        folder, module = str(path.parent), path.stem
        if not PathFinder.find_spec(module, [folder]):
            raise ValueError(f"cannot load {name}: there is no such file")
    _forget_namesakes(folder)
    sys.path.insert(0, folder)
    try:
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise ValueError(f"cannot load {name}: {describe(error)}") from None
    if not callable(found):
        raise ValueError(f"{name} is no function, but of type {type(found).__name__}")
    return found


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """What the user's code prints is no part of a report, be it from Python, C or a compiler."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)


def name_of(function: Function) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__module__", None)
    return f"{module}:{name}" if module else name


def describe(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [it for it in frames if not (_is_installed(it.filename) or it.filename.startswith("<"))]
    place = f" ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":") + place
