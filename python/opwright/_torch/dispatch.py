"""A public call through torch's dispatcher: for autograd, autocast, subclasses and tracing.

torch.compile traces this file.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opwright import _host
from opwright._schema import Op, Param
from opwright._torch import private, shapes
from opwright._torch.library import DEVICES, DTYPES, TorchOp, refuse

OPS: list[TorchOp] = []


@torch.library.custom_op("opwright::_snapshot", mutates_args=())
def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that the compiler cannot optimize away."""
    return tensor.clone()


_snapshot.register_fake(lambda tensor: torch.empty_like(tensor))


def _from_array(op: Op, name: str, value: Any, is_written: bool) -> torch.Tensor:
    is_compiling = torch.compiler.is_dynamo_compiling()
    if is_compiling and isinstance(value, np.ndarray) and not is_written:
        return torch.as_tensor(value)
    if is_compiling or value is None or isinstance(value, (str, list, tuple, int, float)):
        raise TypeError(f"{op.name}: `{name}` must be a tensor, got {type(value).__name__}")
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    array = np.from_dlpack(value) if is_foreign else np.asarray(value)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        if is_written:
            raise ValueError(f"{op.name}: `{name}` is written, but it is read-only or reversed")
        array = array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _as_tensor(op: Op, name: str, value: Any, is_written: bool) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return _from_array(op, name, value, is_written)
    if value.device.type not in DEVICES or value.layout != torch.strided or value.is_nested:
        refuse(op.name, name, value)
    return value


def _as_attr(op: Op, param: Param, value: Any, out: torch.Tensor | None) -> Any:
    if value is None and param.takes_none:
        return None
    if param.kind == "string" and not isinstance(value, str):
        raise TypeError(f"{op.name}: `{param.name}` must be a string, got {value!r}")
    if param.kind == "int" and not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{op.name}: `{param.name}` must be an integer, got {value!r}")
        value = int(value)
    if param.kind == "int" and isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"{op.name}: `{param.name}` must fit in 64 bits, got {value}")
    if param.kind != "dtype" or isinstance(value, torch.dtype):
        return value
    if value is None or isinstance(value, _host.DefaultDType):
        return None if out is None else out.dtype
    name = value if isinstance(value, str) else _host.dtype_name(value)
    if name not in DTYPES:
        allowed = ", ".join(param.dtypes)
        raise TypeError(f"{op.name}: `{param.name}` must be one of {allowed}, got {value!r}")
    return DTYPES[name]


def _mask_of_outputs(op: Op, mask: Any, wants_intermediates: bool) -> list[bool]:
    count = len(op.results)
    if mask is not None and (not isinstance(mask, (list, tuple)) or len(mask) != count):
        raise ValueError(
            f"{op.name}: `output_mask` must be a list or tuple of {count} bools, got {mask!r}"
        )
    wanted = [True] * count if mask is None else list(mask)
    return [wants_intermediates if p.intermediate else bool(wanted.pop(0)) for p in op.outputs]


def _check_out(op: Op, out: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
    if out.dtype != dtype:
        raise TypeError(f"{op.name}: `out` must be {dtype}, got {out.dtype}")
    if tuple(out.shape) != tuple(shape):
        raise ValueError(f"{op.name}: `out` must have shape {list(shape)}, got {list(out.shape)}")


def _check_out_early(op: Op, out: torch.Tensor, arguments: dict[str, Any]) -> None:
    """Before an op changes its cache. A compiled call has been checked by being traced."""
    first = next(param.name for param in op.inputs if arguments[param.name] is not None)
    if out.device != (device := arguments[first].device):
        raise ValueError(f"{op.name}: `out` must be on {device} like `{first}`, got {out.device}")
    if any(param.in_place for param in op.inputs) and not torch.compiler.is_compiling():
        dtype, shape = shapes.infer(op, arguments)[op.outputs.index(op.results[0])]
        _check_out(op, out, DTYPES[str(dtype)], shape)
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"{op.name}: `out` is written, but some of its elements share memory")


def dispatch(index: int, *values: Any) -> Any:
    """Takes what `_native.run` takes."""
    defined = OPS[index]
    op = defined.op
    given_out, returns_all = values[-2], values[-1] is _host.ALL
    mask = None if returns_all else values[-1]
    out = None if given_out is None else _as_tensor(op, "out", given_out, True)

    arguments: dict[str, Any] = {}
    needs_grad = out is not None and out.requires_grad
    for param, value in zip(op.inputs, values, strict=False):
        if value is None and not param.optional:
            raise TypeError(f"{op.name}: `{param.name}` is missing")
        tensor = arguments[param.name] = (
            None if value is None else _as_tensor(op, param.name, value, param.in_place)
        )
        needs_grad = needs_grad or (tensor is not None and tensor.requires_grad)
    needs_grad = needs_grad and torch.is_grad_enabled()
    # Under vmap, a tensor does not show whether it needs a gradient.
    if needs_grad or (torch.is_grad_enabled() and private.is_in_functorch(if_unknown=True)):
        copy = _snapshot if torch.compiler.is_compiling() else torch.clone
        for param, value in zip(op.inputs, values, strict=False):
            # Autograd may save an array, and cannot see it change before the backward pass.
            if not (value is None or param.in_place or isinstance(value, torch.Tensor)):
                arguments[param.name] = copy(arguments[param.name])
    for param, value in zip(op.attrs, values[len(op.inputs) :], strict=False):
        arguments[param.name] = _as_attr(op, param, value, out)
    arguments["output_mask"] = _mask_of_outputs(op, mask, returns_all)

    if out is None:
        outputs = defined.call(arguments)
    elif needs_grad:
        raise ValueError(f"{op.name}: `out` cannot be used while an argument requires a gradient")
    else:
        _check_out_early(op, out, arguments)
        with torch.autocast(out.device.type, enabled=False):  # like torch's own out= variants
            outputs = defined.call(arguments)

    results = []
    for param, output in zip(op.outputs, outputs, strict=True):
        if out is not None and not param.intermediate:
            _check_out(op, out, output.dtype, output.shape)
            out.copy_(output)
            results.append(given_out)
        elif returns_all or not param.intermediate:
            is_numpy = output is not None and not any(isinstance(v, torch.Tensor) for v in values)
            results.append(output.numpy() if is_numpy else output)
    return results[0] if len(results) == 1 else tuple(results) or None
