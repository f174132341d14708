"""Recording calls of ops, and replaying them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from opwright import _host, _native
from opwright._symbol import Symbol, new_symbol


class StaleError(RuntimeError):
    """A torch tensor that a program has borrowed was moved, cast or resized."""


class Program:
    """Calls of ops that are recorded once, and replayed with their bits and no Python between them.

        program = opwright.Program()
        x = program.input((1, 64), "float32")
        program.finish(opwright.linear(opwright.rmsnorm(x), weight))
        y = program.run(array)

    An op that gets one of the program's tensors is recorded, and returns such tensors. Its other
    arrays are borrowed, so each run sees their values of that moment.

    Args:
        threads: The count for all runs. By default it is that of a single call now, and a run uses
            fewer if that count has since been lowered.
    """

    Stale = StaleError

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"Program: `threads` must be at least 1, got {threads}")
        self._handle = _native.program_create(threads or 0)
        self._inputs: list[Symbol] = []
        self._input_count = 0
        self._results: list[tuple[tuple[int, ...], str]] = []
        self._is_torch = False
        self._workspace_size: int | None = None
        self._workspaces: list[NDArray[Any]] = []  # those that no run is using

    def input(self, shape: Sequence[int], dtype: Any) -> Symbol:
        """A dense tensor that each run is given. Ops may also write it."""
        self._inputs.append(self.empty(shape, dtype))
        return self._inputs[-1]

    def empty(self, shape: Sequence[int], dtype: Any) -> Symbol:
        """A temporary, for ops to fill through `out=`."""
        return new_symbol(self._handle, shape, dtype)

    def finish(self, *results: Symbol) -> None:
        """Ends the recording. Each result is a whole tensor that ops have made, in any shape."""
        for result in results:
            if not isinstance(result, Symbol):
                raise TypeError(
                    "finish: a result must be a tensor of the program, got "
                    f"{type(result).__name__}; an op is only recorded if it gets one"
                )
        slots = *self._inputs, *results
        self._workspace_size = _native.program_finish(self._handle, slots, len(self._inputs))
        self._results = [(result.shape, result._dtype) for result in results]
        self._is_torch = any(slot._is_torch for slot in slots)
        self._input_count, self._inputs = len(self._inputs), []

    def run(self, *inputs: Any, out: Any = None) -> Any:
        """Gives the result, a tuple of several, or None. Threads may call it at once.

        Args:
            inputs: Dense arrays or tensors, as `input` declared them.
            out: The array for the result, or a tuple with one for each. With it, a run after the
                first allocates no array.
        """
        if self._workspace_size is None:
            raise ValueError("Program: call `finish` before `run`")
        if len(inputs) != self._input_count:
            raise TypeError(f"Program: it takes {self._input_count} inputs, got {len(inputs)}")
        results = self._new_results(inputs) if out is None else self._given_results(out)
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = np.empty(self._workspace_size, np.uint8)
        try:
            _native.program_run(self._handle, inputs + results, workspace)
        finally:
            self._workspaces.append(workspace)
        return results[0] if len(results) == 1 else results or None

    def _new_results(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        torch = sys.modules.get("torch")
        given = (isinstance(array, torch.Tensor) for array in inputs) if torch else ()
        if torch and (any(given) if inputs else self._is_torch):
            return tuple(
                torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
                for shape, dtype in self._results
            )
        return tuple(np.empty(shape, _host.numpy_dtype(dtype)) for shape, dtype in self._results)

    def _given_results(self, out: Any) -> tuple[Any, ...]:
        results = tuple(out) if isinstance(out, tuple | list) else (out,)
        if len(results) != len(self._results):
            raise TypeError(
                f"Program: `out` must have {len(self._results)} arrays, got {len(results)}"
            )
        return results

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Program holds addresses, so it cannot be pickled or copied")


_native.bind_programs({"symbol_type": Symbol, "stale_error": StaleError})
