"""Guards against activation checkpointing, which runs a call again in the backward pass.

Compiled code evaluates Python once, when it is traced, so there each guard is an op.
"""

from __future__ import annotations

from typing import Any

import torch

from opwright._torch import private


def is_in_backward() -> bool:
    return bool(private.current_graph_task_id() != -1)


def refuse(caller: str, name: str) -> None:
    if is_in_backward():
        raise RuntimeError(
            f"{caller} updates `{name}`, so it cannot be recomputed in a backward pass; "
            f"keep it out of activation checkpointing, or call it without `{name}`"
        )


@torch.library.custom_op("opwright::_unless_recomputed", mutates_args=())
def _unless_recomputed(value: torch.Tensor, caller: str, name: str) -> torch.Tensor:
    refuse(caller, name)
    return value.clone()


_unless_recomputed.register_fake(lambda value, caller, name: torch.empty_like(value))
_unless_recomputed.register_autograd(lambda ctx, grad: (grad, None, None))


def unless_recomputed(value: Any, caller: str, name: str) -> Any:
    """Returns `value`, or raises in a backward pass: `caller` would update `name` a second time.

    Compiled code makes the check only if it uses the result.
    """
    if torch.compiler.is_compiling():
        return _unless_recomputed(value, caller, name)
    refuse(caller, name)
    return value


def _is_in_function() -> bool:
    """`no_grad` turns off only the reverse mode; an autograd.Function the forward mode too."""
    return not (private.is_forward_ad_enabled() or torch.is_inference_mode_enabled())


@torch.library.custom_op("opwright::_is_in_function", mutates_args=())
def _is_in_function_op(anchor: torch.Tensor) -> torch.Tensor:
    return anchor.new_full((), _is_in_function(), dtype=torch.bool)


_is_in_function_op.register_fake(lambda anchor: anchor.new_empty((), dtype=torch.bool))


def is_reentrant(anchor: torch.Tensor) -> bool | torch.Tensor:
    """Whether this is the first run under `use_reentrant=True`, of which autograd keeps no graph.

    `anchor` is any tensor of the call. It keeps the compiler from taking the answer for a constant.
    """
    if torch.is_grad_enabled():
        return False
    is_compiling = torch.compiler.is_compiling()
    answer: bool | torch.Tensor = _is_in_function_op(anchor) if is_compiling else _is_in_function()
    return answer
