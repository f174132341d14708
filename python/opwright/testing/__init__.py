"""Judging another implementation of an op by Opwright's float64 golden. It needs no torch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from opwright.testing import _attrs, _dump, _judge, _load, _terminal
from opwright.testing._tolerance import Overrides

__all__ = ["assert_matches"]

_Source = str | os.PathLike[str] | Mapping[str, Any]
_Bound = float | Mapping[str, float] | None


def assert_matches(
    dump: _Source,
    *,
    op: str | None = None,
    attrs: Mapping[str, Any] | str | None = None,
    against: _Source | None = None,
    criterion: Literal["elementwise", "three-way"] = "elementwise",
    atol: _Bound = None,
    rtol: _Bound = None,
    ulps: _Bound = None,
    dtype: Any = None,
    ignore: str | Iterable[str] = (),
) -> None:
    """Does what `opwright verify` does, with its options as keywords.

    `dump` is a path, or a mapping from a dump's names to arrays or to torch tensors on any device:

        assert_matches({"x": x, "alpha": alpha, "out": y}, op="prelu", attrs={"mode": "channel"})

    `atol`, `rtol` and `ulps` are numbers, or mappings from the names of results to numbers.
    `dtype` is one dtype, or a mapping from the names of inputs to dtypes.

    Raises:
        AssertionError: A result is wrong. The message is the report.
        ValueError: The dump cannot be judged.
    """
    __tracebackhide__ = True
    patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    given = _attrs.from_metadata(attrs) if isinstance(attrs, str) else dict(attrs or {})
    options = _load.LoadOptions(op, given, _load.float_dtypes(dtype), patterns)
    call = _load.load(_dump.open_dump(dump), options, judged=True)
    other = None if against is None else _load.load_other(_dump.open_dump(against), options, call)
    report = _judge.judge(call, other, criterion, Overrides.of(atol=atol, rtol=rtol, ulps=ulps))
    if not report.passed:
        raise AssertionError(_terminal.render(report))
