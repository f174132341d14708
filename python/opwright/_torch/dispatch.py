"""A public call through torch's dispatcher: for autograd, autocast, subclasses and tracing.

torch.compile traces this file.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from opwright import _host
from opwright._schema import Op, Param
from opwright._torch.library import DTYPES, TorchOp, refuse

OPS: list[TorchOp] = []


def _as_tensor(op: Op, name: str, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        if not isinstance(value, np.ndarray):
            raise TypeError(f"{op.name}: `{name}` must be a tensor, got {type(value).__name__}")
        if torch.compiler.is_dynamo_compiling() or value.dtype.name != "bfloat16":
            return torch.as_tensor(value)
        return torch.as_tensor(value.view(np.int16)).view(torch.bfloat16)
    if value.device.type != "cpu" or value.layout != torch.strided:
        refuse(op.name, name, value)
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
        raise NotImplementedError(f"opwright.{op.name} has no forward-mode derivative")
    return value


def _as_attr(op: Op, param: Param, value: Any, out: torch.Tensor | None) -> Any:
    if param.kind == "string" and not isinstance(value, str):
        raise TypeError(f"{op.name}: `{param.name}` must be a string, got {value!r}")
    if param.kind == "int" and not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{op.name}: `{param.name}` must be an integer, got {value!r}")
        return int(value)
    if param.kind != "dtype" or isinstance(value, torch.dtype):
        return value
    if value is None or isinstance(value, _host.DefaultDType):
        return None if out is None else out.dtype
    name = value if isinstance(value, str) else _host.dtype_name(value)
    if name not in DTYPES:
        allowed = ", ".join(param.dtypes)
        raise TypeError(f"{op.name}: `{param.name}` must be one of {allowed}, got {value!r}")
    return DTYPES[name]


def _mask_of_outputs(op: Op, mask: Any, keeps_intermediates: bool) -> list[bool]:
    count = len(op.results)
    if mask is not None and (not isinstance(mask, (list, tuple)) or len(mask) != count):
        raise ValueError(
            f"{op.name}: `output_mask` must be a list or tuple of {count} bools, got {mask!r}"
        )
    wanted = [True] * count if mask is None else list(mask)
    return [keeps_intermediates if p.intermediate else bool(wanted.pop(0)) for p in op.outputs]


def _write(op: Op, out: torch.Tensor, result: torch.Tensor) -> None:
    if out.dtype != result.dtype:
        raise TypeError(f"{op.name}: `out` must be {result.dtype}, got {out.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"{op.name}: `out` must have shape {result.shape}, got {out.shape}")
    out.copy_(result)


def dispatch(index: int, *values: Any) -> Any:
    """Takes what `_native.run` takes."""
    defined = OPS[index]
    op = defined.op
    given_out, returns_all = values[-2], values[-1] is _host.ALL
    mask = None if returns_all else values[-1]
    out = None if given_out is None else _as_tensor(op, "out", given_out)

    arguments: dict[str, Any] = {}
    needs_grad = out is not None and out.requires_grad
    for param, value in zip(op.inputs, values, strict=False):
        if value is None and not param.optional:
            raise TypeError(f"{op.name}: `{param.name}` is missing")
        tensor = arguments[param.name] = (
            None if value is None else _as_tensor(op, param.name, value)
        )
        needs_grad = needs_grad or (tensor is not None and tensor.requires_grad)
    needs_grad = needs_grad and torch.is_grad_enabled()
    for param, value in zip(op.attrs, values[len(op.inputs) :], strict=False):
        arguments[param.name] = _as_attr(op, param, value, out)
    arguments["output_mask"] = _mask_of_outputs(op, mask, needs_grad or returns_all)

    if out is None:
        outputs = defined.call(arguments)
    elif needs_grad:
        raise ValueError(f"{op.name}: `out` cannot be used while an argument requires a gradient")
    else:
        with torch.autocast("cpu", enabled=False):  # like torch's own out= variants
            outputs = defined.call(arguments)

    results = []
    for param, output in zip(op.outputs, outputs, strict=True):
        if out is not None and not param.intermediate:
            _write(op, out, output)
            results.append(given_out)
        elif returns_all or not param.intermediate:
            is_numpy = output is not None and not any(isinstance(v, torch.Tensor) for v in values)
            results.append(output.numpy() if is_numpy else output)
    return results[0] if len(results) == 1 else tuple(results)
