"""Whether a user or a library has patched code that we would stand in for."""

from __future__ import annotations

from typing import Any

_AUTHORS = "transformers", "torch", "kernels", "opwright"


def is_patched(function: Any) -> bool:
    """Whether it, or a function that it wraps, comes from another package.

    `functools.wraps` gives a patch the `__module__` of its original, but not its globals.
    """
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if home.partition(".")[0] not in _AUTHORS:
            return True
        function = getattr(function, "__wrapped__", None)
    return False
