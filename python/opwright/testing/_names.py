"""What a dump calls the tensors of an op and of its gradient op."""

from __future__ import annotations

import functools
from typing import NamedTuple

from opwright import _schema
from opwright._schema import Op, Param
from opwright.testing._attrs import forward_of


class Slot(NamedTuple):
    """An input or a result. A tensor that is updated in place is both, so it has two slots."""

    is_result: bool
    name: str


def passes(op: Op) -> list[Op]:
    return [op, _schema.find(op.backward)] if op.backward else [op]


def results_of(op: Op) -> list[Param]:
    return [*op.outputs, *(param for param in op.inputs if param.in_place)]


def _spellings(op: Op, param: Param) -> list[str]:
    """Mamba-3's final states go by the names of the initial ones."""
    short = param.name.removeprefix("final_")
    first = short if any(short == given.name for given in op.inputs) else param.name
    return list(dict.fromkeys([first, *op.spellings(param)]))


def _names(op: Op, param: Param, is_result: bool) -> list[str]:
    prefix = "out." if is_result else "in."
    own = _spellings(op, param)
    names = [prefix + name for name in own] + own
    if param.gradient_of:
        forward = forward_of(op)
        origin = next(p for p in forward.inputs + forward.outputs if p.name == param.gradient_of)
        prefix = "grad." if is_result else "dout."
        return [prefix + name for name in _spellings(forward, origin) + own] + names
    if is_result and param.in_place:
        names.append(f"{param.name}_out")
    return names + [f"out.{param.may_alias}"] * bool(param.may_alias)


@functools.cache
def slots(op: Op) -> dict[str, Slot]:
    """Every accepted name, with a slot's usual name first. Without a prefix, inputs win."""
    table: dict[str, Slot] = {}
    for is_result in (False, True):
        for pass_op in passes(op):
            for param in results_of(pass_op) if is_result else pass_op.inputs:
                if is_result or pass_op is op or param.gradient_of:
                    for name in _names(pass_op, param, is_result):
                        table.setdefault(name, Slot(is_result, param.name))
    return table


def label(op: Op, name: str, *, is_result: bool) -> str:
    return next(key for key, slot in slots(op).items() if slot == (is_result, name))
