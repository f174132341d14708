"""Finding a user's function by the name on a command line, and saying how it failed."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

Function = Callable[..., Any]


def find(name: str) -> Function:
    """MODULE:FUNCTION, as `python -m` would find the module. It may also be a .py file."""
    module, colon, attribute = name.strip().rpartition(":")
    if not (module and colon and attribute):
        raise ValueError(f"a function is named as MODULE:FUNCTION, got {name!r}")
    folder = Path()
    if module.endswith(".py") or os.sep in module:
        folder, module = Path(module).expanduser().parent, Path(module).stem
    sys.path.insert(0, os.path.abspath(folder))
    try:
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise ValueError(f"cannot load {name}: {describe(error)}") from None
    if not callable(found):
        raise ValueError(f"{name} is no function, but of type {type(found).__name__}")
    return found


def name_of(function: Function) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__module__", None)
    return f"{module}:{name}" if module else name


def describe(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed."""
    installed = sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<"
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(installed)]
    place = f" ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":") + place
