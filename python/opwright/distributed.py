"""For experts that are spread over the ranks of a process group: moving rows, clipping gradients.

Rank w holds the experts with the global ids w * n_expert up to (w + 1) * n_expert. All ranks of the
group must make each call, and run its backward pass if any does.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable

try:
    import torch
    import torch.distributed as dist
except ImportError as error:
    raise ImportError(
        'opwright.distributed needs PyTorch: pip install "opwright[torch]"'
    ) from error

from opwright._exchange import Exchange, joining, swap
from opwright.nn import _moe_shards

__all__ = ["clip_grad_norm_", "global_gather", "global_scatter"]


def global_scatter(
    x: torch.Tensor,
    local_count: torch.Tensor,
    global_count: torch.Tensor,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Sends each row to the rank that holds its expert. The gradient is `global_gather`.

    The rows of `x` are sorted by global expert id. Both counts have n_worker * n_expert elements:
    at w * n_expert + e, `local_count` has the rows that this rank sends to expert e of rank w, and
    `global_count` the rows that rank w sends to this rank's expert e. The result is sorted by
    expert, then by sender.

    If the arguments of any rank are wrong, or disagree with another's, all ranks raise ValueError
    before a row is sent.
    """
    x = _agreed("global_scatter", x, local_count, global_count, group)
    return Exchange(local_count, global_count, group).scatter(x)


def global_gather(
    x: torch.Tensor,
    local_count: torch.Tensor,
    global_count: torch.Tensor,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Undoes `global_scatter`, given the same counts. The gradient is `global_scatter`."""
    x = _agreed("global_gather", x, local_count, global_count, group)
    return Exchange(local_count, global_count, group).gather(x)


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_` by the 2-norm, counting the experts of all ranks.

    The gradients of all other parameters must be the same on every rank. Returns the norm.
    """
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    owners = _moe_shards.owners()
    squares: dict[dist.ProcessGroup | None, torch.Tensor] = {}
    for parameter in parameters:
        group = owners[parameter].group if parameter in owners else None
        total = squares.setdefault(group, torch.zeros((), dtype=torch.float64))
        if parameter.grad is not None:
            total += torch.linalg.vector_norm(parameter.grad, dtype=torch.float64).square()
    for group, total in squares.items():
        if group is not None:
            dist.all_reduce(total, group=group)
    norm = torch.tensor(math.sqrt(sum(map(float, squares.values()))))
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


def _fault(name: str, x: object, counts: dict[str, object], workers: int) -> str | None:
    if not isinstance(x, torch.Tensor) or x.ndim == 0 or not x.is_cpu:
        return "`x` must be a CPU tensor of rows"
    sizes, totals = set(), {}
    for key, count in counts.items():
        if not isinstance(count, torch.Tensor) or count.dtype not in (torch.int32, torch.int64):
            return f"`{key}` must be an int32 or int64 tensor"
        if not count.numel() or count.numel() % workers:
            return f"`{key}` must have {workers} * n_expert elements, got {count.numel()}"
        if count.min() < 0:
            return f"`{key}` must not be negative, got {int(count.min())}"
        sizes.add(count.numel())
        totals[key] = int(count.sum())
    if len(sizes) > 1:
        return f"both counts must have as many elements, got {min(sizes)} and {max(sizes)}"
    key = "local_count" if name == "global_scatter" else "global_count"
    if len(x) != totals[key]:
        return f"`x` must have sum({key}) = {totals[key]} rows, got {len(x)}"
    return None


def _fingerprints(x: torch.Tensor, count: torch.Tensor, workers: int) -> list[int]:
    """For each rank, a number that stands for the rows that travel between it and this one."""
    rows = x.dtype, tuple(x.shape[1:])
    return [zlib.crc32(repr((rows, part)).encode()) for part in count.reshape(workers, -1).tolist()]


def _agreed(
    name: str,
    x: torch.Tensor,
    local_count: torch.Tensor,
    global_count: torch.Tensor,
    group: dist.ProcessGroup | None,
) -> torch.Tensor:
    """Returns `x`, with a gradient if that of any rank has one.

    A rank that raised alone would leave the others waiting, and gloo aborts the process on a
    message of the wrong size.
    """
    workers = dist.get_world_size(group)
    fault = _fault(name, x, {"local_count": local_count, "global_count": global_count}, workers)
    told = swap(
        torch.tensor([-1] * workers if fault else _fingerprints(x, local_count, workers)), group
    )
    if not fault:
        pairs = enumerate(zip(told.tolist(), _fingerprints(x, global_count, workers), strict=True))
        if senders := [rank for rank, (sent, expected) in pairs if sent not in (expected, -1)]:
            fault = f"rank {senders[0]} has another `local_count` than `global_count` says, "
            fault += "or rows of another shape or dtype"
    needs_grad = not fault and x.requires_grad and torch.is_grad_enabled()
    reports = swap(torch.tensor([[bool(fault), needs_grad]] * workers, dtype=torch.int64), group)
    if reports[:, 0].any():
        culprit = int(reports[:, 0].argmax())
        raise ValueError(f"{name}: {fault or f'the arguments of rank {culprit} were refused'}")
    return joining(x, bool(reports[:, 1].any()))
