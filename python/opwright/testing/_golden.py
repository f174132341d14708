"""The results of a call, from the float64 references or from the kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from opwright import _host, _native
from opwright._schema import Op
from opwright.testing._arrays import FLOATS, Array, cast
from opwright.testing._call import Call, as_value_errors

Progress = Callable[[float], None]
"""Takes the fraction of a call's operations that is done."""

Arguments = dict[str, Any]
"""The input tensors and the attributes of a call, by name."""

Results = dict[str, Array]

_QUICK_OPERATIONS = 2e7  # a call with fewer shows no progress
_PROGRESS_WHOLE = 1 << 30  # OW_PROGRESS_WHOLE


def _run_with_progress(run: Callable[[Array], Any], progress: Progress | None) -> Any:
    """Runs on another thread, so that this one can show progress and take an interrupt."""
    state = np.zeros(2, np.int64)
    if progress is None:
        return run(state)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run, state)
        try:
            while wait([future], 0.1).not_done:
                progress(min(float(state[0]) / _PROGRESS_WHOLE, 1))
        finally:
            state[1] = not future.done()  # cancels it
    progress(1)
    return future.result()


def run_op(
    op: Op,
    values: Arguments,
    wanted: Collection[str] | None = None,
    *,
    kernels: bool = False,
    progress: Progress | None = None,
) -> Results:
    """In-place inputs are copied first, so `values` does not change."""
    updated = {
        param.name: np.array(values[param.name], None if kernels else np.float64)
        for param in op.inputs
        if param.in_place and param.name in values
    }
    alike = {
        param.name: np.asarray(values[param.name], np.float64)
        for param in op.inputs
        if param.dtype_like in updated and param.name in values and not kernels
    }
    given = [(values | alike | updated).get(param.name) for param in op.inputs + op.attrs]
    mask = [wanted is None or param.name in wanted for param in op.outputs]
    with as_value_errors():
        if kernels:
            outputs = _native.run_kernel(op.index, *given, False, mask)
        else:
            outputs = _run_with_progress(
                lambda state: _native.golden(op.index, *given, state, mask), progress
            )
    named = zip(op.outputs, [outputs] if len(op.outputs) == 1 else outputs or (), strict=True)
    return {param.name: array for param, array in named if array is not None} | updated


def gradient_inputs(call: Call, backward: Op, forward: Results, *, kernels: bool) -> Results:
    """The gradient of an output is zero if it is not given."""
    values = forward | call.inputs
    saved = {param.name for param in backward.inputs}
    for param in (param for param in backward.inputs if param.gradient_of):
        dtype, shape = call.specs[str(param.gradient_of)]
        if param.name not in values and not param.optional:
            values[param.name] = np.zeros(shape, _host.numpy_dtype(dtype))
        elif param.name in values and values[param.name].dtype.name != dtype:
            values[param.name] = cast(values[param.name], dtype if kernels else "float64")
        if not kernels and param.name in values and param.gradient_of in saved:
            values[param.name] = cast(values[param.name], "float64")  # like its output
    return values


def compute(
    call: Call,
    wanted: Collection[str],
    *,
    kernels: bool = False,
    choose: Callable[[Results], None] | None = None,
    progress: Progress | None = None,
) -> Results:
    """At least the `wanted` results. `choose` may edit the forward results before the backward
    pass reads them."""
    if call.golden:
        if kernels:
            raise ValueError(f"Opwright has no kernels for {call.op.name}; give --against")
        return call.golden(call)
    passes = [call.op, *(s for s in call.passes[1:] if any(p.name in wanted for p in s.outputs))]
    needed = {*wanted, *(param.name for pass_op in passes[1:] for param in pass_op.inputs)}
    total, done = sum(call.operations[pass_op.name] for pass_op in passes), 0.0

    def report(fraction: float) -> None:
        if progress:
            progress((done + fraction * call.operations[pass_op.name]) / total)

    results: Results = {}
    for pass_op in passes:
        is_first = pass_op is call.op
        tensors = (
            call.inputs if is_first else gradient_inputs(call, pass_op, results, kernels=kernels)
        )
        reporter = report if total > _QUICK_OPERATIONS else None
        results |= run_op(pass_op, tensors | call.attrs, needed, kernels=kernels, progress=reporter)
        done += call.operations[pass_op.name]
        if choose and is_first:
            choose(results)
    return results


def perturbed(inputs: dict[str, Array], fraction: float) -> dict[str, Array]:
    """Each float moved up or down, at random, by that fraction of itself."""
    random = np.random.default_rng(0)

    def perturb(array: Array) -> Array:
        wide = cast(array, "float64" if array.dtype == np.float64 else "float32")
        signs = 2 * random.integers(0, 2, array.shape, np.int8) - 1
        with np.errstate(all="ignore"):
            return np.asarray(wide + wide * np.float32(fraction) * signs, wide.dtype)

    return {name: perturb(a) if a.dtype.name in FLOATS else a for name, a in inputs.items()}
