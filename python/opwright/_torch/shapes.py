"""The C shape inference on symbolic sizes.

C checks the call on example sizes and reports how each output size follows from the inputs. The
same arithmetic on the symbols gives the symbolic shape, with no guard on any of them.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch

from opwright import _native
from opwright._schema import Op, Param
from opwright._torch import private

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": torch.sym_min,
}


def _hint(size: Any) -> int | None:
    """None for a size that depends on data."""
    hint: Any = size.node.hint if isinstance(size, torch.SymInt) else size
    return None if hint is None else int(hint)


def _named_sizes(param: Param, tensor: torch.Tensor) -> list[tuple[str, Any]]:
    """Each size with its name in the pattern, or with none."""
    is_plain = param.pattern and tensor.dtype != torch.uint8
    declared = str(param.pattern).strip("[]").replace("...", "").split(", ") if is_plain else []
    names = ([""] * tensor.ndim + declared)[len(declared) :]
    return list(zip(names, tensor.shape, strict=True))


def _examples(op: Op, tensors: list[torch.Tensor | None], guess: int) -> list[object]:
    sizes = [
        [] if t is None else _named_sizes(p, t) for p, t in zip(op.inputs, tensors, strict=True)
    ]
    known = {
        name: size for pairs in sizes for name, size in pairs if name and _hint(size) is not None
    }

    def example(name: str, size: Any) -> int | None:
        if _hint(size) is not None:
            return _hint(size)
        if name in known:
            private.check_at_run_time(size == known[name])
        return _hint(known.get(name, guess))

    def described(tensor: torch.Tensor, pairs: list[tuple[str, Any]]) -> object:
        gpu = tensor.device.index or 0 if tensor.is_cuda else -1
        return tensor.dtype, tuple(example(*pair) for pair in pairs), gpu

    return [
        None if tensor is None else described(tensor, pairs)
        for tensor, pairs in zip(tensors, sizes, strict=True)
    ]


def _infer_example(op: Op, arguments: dict[str, Any]) -> Any:
    tensors = [arguments[param.name] for param in op.inputs]
    attrs = [arguments[param.name] for param in op.attrs]
    # A size that depends on data is taken for whichever of the others fits; the run checks it.
    hints = [_hint(size) for tensor in tensors if tensor is not None for size in tensor.shape]
    for guess in dict.fromkeys([*filter(None, hints), 1]) if None in hints else ():
        with contextlib.suppress(ValueError):
            _native.infer(op.index, *_examples(op, tensors, guess), *attrs)
            break
    else:
        guess = 1
    return _native.infer(op.index, *_examples(op, tensors, guess), *attrs)


def operations(op: Op, arguments: dict[str, Any]) -> int:
    """Those that the op declares, with a multiply-add as two. Symbolic sizes count as examples."""
    return round(float(_infer_example(op, arguments)[2]))


def infer(op: Op, arguments: dict[str, Any]) -> list[tuple[str | None, list[Any]]]:
    """The dtype and shape of each output."""
    tensors = [arguments[param.name] for param in op.inputs]
    outputs, steps, _ = _infer_example(op, arguments)

    def evaluate(dim: _native.Dim) -> Any:
        size, origin, index, axis = dim
        if origin == "input":
            return tensors[index].shape[axis]
        if origin == "step":
            name, left, right = steps[index]
            return _OPERATORS[name](evaluate(left), evaluate(right))
        return torch.library.get_ctx().new_dynamic_size() if origin == "data" else size

    return [(dtype, [evaluate(dim) for dim in dims]) for dtype, dims in outputs]
