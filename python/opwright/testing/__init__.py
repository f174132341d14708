"""Judging another implementation of an op by Opwright's float64 golden. It needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from opwright.testing import _attrs, _judge, _load, _opening, _terminal
from opwright.testing._dump import Source
from opwright.testing._sweep.api import SweepCase, SweepReport, sweep, sweep_cases
from opwright.testing._tolerance import Bound, Overrides

__all__ = ["SweepCase", "SweepReport", "assert_matches", "sweep", "sweep_cases"]


def assert_matches(
    dump: Source,
    *,
    op: str | Callable[..., Any] | None = None,
    attrs: Mapping[str, Any] | str | None = None,
    against: Source | None = None,
    criterion: Literal["elementwise", "three-way"] = "elementwise",
    atol: Bound = None,
    rtol: Bound = None,
    ulps: Bound = None,
    dtype: Any = None,
    ignore: str | Iterable[str] = (),
) -> None:
    """Does what `opwright verify` does, with its options as keywords.

    `dump` is a path, or a mapping from a dump's names to arrays or to torch tensors on any device:

        assert_matches({"x": x, "alpha": alpha, "out": y}, op="prelu", attrs={"mode": "channel"})

    `op` may also be a function that computes your own op. Its parameters name the inputs, its
    result is `out`, and it runs in float64.

    `atol`, `rtol` and `ulps` are numbers, or mappings from the names of results to numbers.
    `dtype` is one dtype, or a mapping from the names of inputs to dtypes.

    Raises:
        AssertionError: A result is wrong. The message is the report.
        ValueError: The dump cannot be judged.
    """
    __tracebackhide__ = True
    patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    given = _attrs.from_metadata(attrs) if isinstance(attrs, str) else dict(attrs or {})
    name, golden = (None, op) if callable(op) else (op, None)
    options = _load.LoadOptions(name, given, _load.float_dtypes(dtype), patterns)
    call = _opening.open_first(dump, options, golden)
    other = None if against is None else _opening.open_other(against, options, golden, call)
    report = _judge.judge(call, other, criterion, Overrides.of(atol=atol, rtol=rtol, ulps=ulps))
    if not report.passed:
        raise AssertionError(_terminal.render(report))
