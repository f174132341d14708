"""Opens the dumps of a judgement, for one of our ops or for a user's function."""

from __future__ import annotations

from opwright.testing import _dump, _function, _load
from opwright.testing._call import Call
from opwright.testing._user_code import Function


def open_first(source: _dump.Source, options: _load.LoadOptions, golden: Function | None) -> Call:
    dump = _dump.open_dump(source)
    return (
        _function.load(golden, dump, options) if golden else _load.load(dump, options, judged=True)
    )


def open_other(
    source: _dump.Source, options: _load.LoadOptions, golden: Function | None, first: Call
) -> Call:
    dump = _dump.open_dump(source)
    if golden:
        return _load.sharing_inputs(_function.load(golden, dump, options, first), first)
    return _load.load_other(dump, options, first)
