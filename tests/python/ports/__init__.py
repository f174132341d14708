"""Ports of the ops in plain torch, as a porter might write them: right, and with typical faults.

Each module of this package serves some ops, and registers its ports with `port`.
"""

import functools
import importlib
import pkgutil
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    op: str
    name: str
    function: object
    words: str  # of the case that must show it; the default sweep must have such a case
    is_subtle: bool  # too small to show beside the roundings of 16-bit floats


RIGHT = {}  # a list of functions for each op
FAULTS = []


def port(op, faults=(), subtle=()):
    """Registers a right port. Given one of these names as `fault`, it makes that mistake.

    A name may be followed by a colon and the words that turn on the option which it gets wrong.
    Without words, the op's default case must show it.
    """

    def register(function):
        RIGHT.setdefault(op, []).append(function)
        for text in (*faults, *subtle):
            name, _, words = text.partition(":")
            wrong = functools.partial(function, fault=name)
            FAULTS.append(Fault(op, name, wrong, words.strip(), text in subtle))
        return function

    return register


for module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(module.name)
