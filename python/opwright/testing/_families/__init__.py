"""What `opwright case` and `verify` must know of an op beyond its declaration.

Each module of this package serves one op family, and has a dict `RULES` from the names of forward
ops to their `Rules`. The modules are found by scanning the package. Most ops need no rules.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from numpy.random import Generator

from opwright import _schema
from opwright.testing._attrs import forward_of
from opwright.testing._golden import Arguments, Results
from opwright.testing._sizes import Sizes
from opwright.testing._tolerance import Expectations


@dataclass(frozen=True)
class Rules:
    # For `case`: sets the sizes that follow from others in a way that `case:` cannot express.
    default_sizes: Callable[[Sizes], None] | None = None
    # For `case`: replaces index inputs for which independent random values are invalid or useless.
    draw_indices: Callable[[Arguments, Generator], Results] | None = None
    # For `case`: replaces inputs by ones with edges that `data` cannot express.
    plant_edges: Callable[[Arguments, Generator], Results] | None = None
    # For `case`: whether these arguments serve inference alone, so that the case has no gradients.
    is_forward_only: Callable[[Arguments], bool] | None = None
    # For `verify`, if the op has several right answers: takes the device's results and the golden,
    # and changes the golden into the right answer that is nearest to the device's.
    match_choice: Callable[[Arguments, Results, Results], None] | None = None
    # `match_choice` is called only if the dump has one of these results.
    choice_results: tuple[str, ...] = ()
    # For `verify`, forward and backward: widens tolerances, and marks padding.
    adjust_tolerance: Callable[[Arguments, Expectations], None] | None = None
    # Whether a dump may leave out the padding at the end of a result with one axis.
    may_omit_padding: bool = False


@functools.cache
def _all_rules() -> dict[_schema.Op, Rules]:
    return {
        _schema.find(name): rules
        for module in pkgutil.iter_modules(__path__, f"{__name__}.")
        for name, rules in importlib.import_module(module.name).RULES.items()
    }


def rules_of(op: _schema.Op) -> Rules:
    """A gradient op shares the `adjust_tolerance` of its forward op, and nothing else."""
    rules = _all_rules().get(forward_of(op), Rules())
    return Rules(adjust_tolerance=rules.adjust_tolerance) if op.is_gradient else rules
