"""Tells torch's `FlopCounterMode` the operations that each op declares."""

from __future__ import annotations

import functools
from typing import Any

import torch

from opwright._torch import shapes
from opwright._torch.library import TorchOp


def _count(defined: TorchOp, *values: Any, out_val: Any = None) -> int:
    return shapes.operations(defined.op, defined.bind(values))


def register(ops: list[TorchOp]) -> None:
    from torch.utils.flop_counter import register_flop_formula

    for defined in ops:
        count = functools.partial(_count, defined)
        register_flop_formula(getattr(torch.ops.opwright, defined.op.name), get_raw=True)(count)
