"""How far the results of an op move when its operands are rounded.

A sum that cancels, or a norm of such a sum, magnifies roundings by a factor that the data decide.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from opwright._schema import Op
from opwright.testing import _golden, _names
from opwright.testing._arrays import FLOATS, Array, cast
from opwright.testing._golden import Arguments, Results

_TRIALS = 8


def estimate(op: Op, args: Arguments, wanted: Collection[str]) -> Results:
    """Results of a forward op and its gradient op from the float32 kernels. They only size
    tolerances, for which the golden would be too slow."""
    values = {
        name: cast(it, "float32") if isinstance(it, np.ndarray) and it.dtype.name in FLOATS else it
        for name, it in args.items()
    }
    results: Results = {}
    for step in _names.passes(op):
        if not any(it.name in wanted for it in _names.results_of(step)):
            continue
        for it in (it for it in step.inputs if it.gradient_of and not it.optional):
            if it.name not in values:
                output = str(it.gradient_of)
                values[it.name] = np.zeros_like(estimate(op, args, [output])[output])
        results |= _golden.run_op(step, values, wanted, kernels=True)
    return results


def spread(op: Op, args: Arguments, moves: Mapping[str, Array], wanted: Collection[str]) -> Results:
    """The RMS change of each result's elements, when each element of the inputs in `moves` goes up
    or down by that much at random. It is zero where a result is not finite."""
    random, unmoved = np.random.default_rng(0), estimate(op, args, wanted)
    norms = {name: np.zeros(unmoved[name].shape) for name in wanted}
    with np.errstate(all="ignore"):
        for _ in range(_TRIALS):
            moved = {
                name: cast(args[name], "float32")
                + by * (2 * random.integers(0, 2, args[name].shape, np.int8) - 1)
                for name, by in moves.items()
            }
            results = estimate(op, args | moved, wanted)
            for name, norm in norms.items():
                norm += np.square(results[name] - unmoved[name], dtype=np.float64)
    return {name: np.sqrt(np.nan_to_num(it, posinf=0) / _TRIALS) for name, it in norms.items()}
