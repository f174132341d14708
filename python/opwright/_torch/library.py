"""An op's schema, kernel, fake kernel and autocast rule."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from opwright import _native, _schema
from opwright._schema import Op, Param
from opwright._torch import private, recomputation, shapes

LIBRARY = torch.library.Library("opwright", "DEF")
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in ("float32", "bfloat16", "float16", "float64", "int8", "uint8", "int32", "int64")
}
DEVICES = {"cpu": torch.DispatchKey.AutocastCPU, "cuda": torch.DispatchKey.AutocastCUDA}
_TYPES = {"int": "int", "float": "float", "bool": "bool", "string": "str", "dtype": "ScalarType"}


@dataclass(frozen=True)
class TorchOp:
    """All arguments are positional: the op's own, in Python's order, then up to two of ours."""

    op: Op
    overload: Any
    names: tuple[str, ...]
    defaults: tuple[object, ...]

    def bind(self, values: tuple[Any, ...]) -> dict[str, Any]:
        """By name. The dispatcher drops trailing arguments that have their defaults."""
        return dict(zip(self.names, values + self.defaults[len(values) :], strict=True))

    def call(self, arguments: dict[str, Any]) -> tuple[Any, ...]:
        given = zip(self.names, self.defaults, strict=True)
        outputs = self.overload(*[arguments.get(name, default) for name, default in given])
        return outputs if isinstance(outputs, tuple) else (outputs,) * len(self.op.outputs)


def refuse(op: str, name: str, tensor: torch.Tensor) -> NoReturn:
    """Says why a tensor's memory cannot be used."""
    if tensor.device.type not in DEVICES:
        allowed = "the CPU or on CUDA" if _schema.find(op).runs_on_cuda else "the CPU"
        raise ValueError(f"{op}: `{name}` must be on {allowed}, got device {tensor.device}")
    layout = "nested" if tensor.is_nested else tensor.layout
    raise TypeError(
        f"{op}: `{name}` must be a plain strided tensor, "
        f"got a {type(tensor).__name__} of layout {layout} and dtype {tensor.dtype}"
    )


def _spell(param: Param, position: int) -> tuple[str, object]:
    """The parameter in a schema, and its default."""
    if param.kind == "dtype" or param.takes_none:
        return f"{_TYPES[param.kind]}? {param.name}", None
    if param.kind != "tensor":
        return f"{_TYPES[param.kind]} {param.name}", param.default
    alias = f"(a{position}!)" if param.in_place else ""
    return f"Tensor{alias}{'?' * param.optional} {param.name}", None


def _signature(op: Op) -> tuple[str, tuple[str, ...], tuple[object, ...]]:
    by_name = {param.name: param for param in op.inputs + op.attrs}
    params = [by_name[name] for name in op.call_order]
    spelled = [_spell(param, i) for i, param in enumerate(params)]
    if any(output.optional for output in op.outputs):
        spelled.append(("bool[]? output_mask", None))
    if op.is_gradient:
        spelled.append(("bool keep_layouts", False))
    required = max(i + 1 for i, param in enumerate(params) if not param.optional)
    arguments = [
        text if i < required else f"{text}={default!r}" for i, (text, default) in enumerate(spelled)
    ]
    schema = f"{op.name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(op.outputs))})"
    return schema, tuple(text.split()[-1] for text, _ in spelled), tuple(d for _, d in spelled)


def _run(defined: TorchOp, *values: Any) -> Any:
    op, arguments = defined.op, defined.bind(values)
    for param in op.inputs:
        if param.in_place and arguments[param.name] is not None:
            recomputation.refuse(op.name, param.name)
    return _native.run_kernel(
        op.index,
        *[arguments[param.name] for param in op.inputs + op.attrs],
        arguments.get("keep_layouts"),
        arguments.get("output_mask"),
    )


def _run_fake(defined: TorchOp, *values: Any) -> Any:
    op, arguments = defined.op, defined.bind(values)
    tensors = {p.name: arguments[p.name] for p in op.inputs if arguments[p.name] is not None}
    devices = {tensor.device.type for tensor in tensors.values()}
    for name, tensor in tensors.items():
        if tensor.device.type not in DEVICES and devices != {"meta"}:
            refuse(op.name, name, tensor)

    mask = arguments.get("output_mask") or [True] * len(op.outputs)
    laid_out = {param.name for param in op.inputs if not param.shape_only}
    outputs: list[torch.Tensor | None] = []
    for param, is_wanted, (dtype, shape) in zip(
        op.outputs, mask, shapes.infer(op, arguments), strict=True
    ):
        model = tensors.get(param.shape_like) if param.shape_like in laid_out else None
        keeps_layout = param.keeps_layout or arguments.get("keep_layouts")
        if dtype is None or (param.optional and not is_wanted):
            outputs.append(None)
        elif keeps_layout and model is not None and model.dtype == DTYPES[dtype]:
            outputs.append(torch.empty_like(model))
        else:
            outputs.append(next(iter(tensors.values())).new_empty(shape, dtype=DTYPES[dtype]))
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _run_autocast(defined: TorchOp, device: str, *values: Any) -> Any:
    """As torch does for its own low-precision ops, float64 is left alone."""
    arguments, dtype = defined.bind(values), torch.get_autocast_dtype(device)
    with private.excluding_dispatch_keys(torch.DispatchKeySet(DEVICES[device])):
        for param in defined.op.inputs:
            tensor = arguments[param.name] if param.autocasts else None
            if tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64:
                arguments[param.name] = tensor.to(dtype)
        return defined.overload(*arguments.values())


def define(op: Op) -> TorchOp:
    schema, names, defaults = _signature(op)
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    defined = TorchOp(op, getattr(torch.ops.opwright, op.name).default, names, defaults)
    # For every device, so that the extension can name the one that it refuses.
    LIBRARY.impl(op.name, functools.partial(_run, defined), "CompositeExplicitAutograd")
    torch.library.register_fake(
        defined.overload, functools.partial(_run_fake, defined), lib=LIBRARY
    )
    if any(param.autocasts for param in op.inputs):
        for device, key in DEVICES.items():
            LIBRARY.impl(op.name, functools.partial(_run_autocast, defined, device), key.name)
    return defined
