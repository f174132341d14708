"""SmoothQuant: a channel with outliers is divided by a factor in the layer that makes it, and the
weights that read it are multiplied by the same. So a checkpoint needs nothing more.

The factors are powers of two, which round no weight that stays in range. The float model then
gives the same results, which is checked at the end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwright._torch.private import tree_leaves
from opwright.hf._progress import shown
from opwright.hf.layers._linear import LINEAR
from opwright.hf.quantize import _calibration, _rescaling
from opwright.hf.quantize._consumers import Link, find_links
from opwright.hf.quantize._convert import matrices_of

_MAX_EXPONENT = 8


def _factors(link: Link, strength: float) -> Tensor:
    """peak^strength / weight_peak^(1 - strength), relative to the median channel."""
    columns = (weight.flatten(0, -2) for weight in link.consumer_weights.values())
    weight_peak = torch.stack([torch.maximum(m.amax(0), -m.amin(0)) for m in columns]).amax(0)
    exponents = strength * link.peak.log2() - (1 - strength) * weight_peak.float().log2()
    exponents = exponents.where(exponents.isfinite(), torch.nan)
    exponents = (exponents - exponents.nanmedian()).nan_to_num(0)
    factors: Tensor = exponents.round().clamp(-_MAX_EXPONENT, _MAX_EXPONENT).exp2()
    return factors


def _changes(links: list[Link], all_factors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each weight, and what to multiply its last axis by."""
    changes = []
    for link, factors in zip(links, all_factors, strict=True):
        changes += [(weight, 1 / factors) for weight in link.producer_weights]
        changes += [(weight, factors) for weight in link.consumer_weights.values()]
    return changes


@torch.inference_mode()  # which may also write to the weights of a model that was made in it
def _rescale(weight: Tensor, factors: Tensor, undo: list[Callable[[], Any]]) -> None:
    """Adds a step to `undo` that restores the weight exactly, wherever this is interrupted. On
    return, that step holds only the few values that overflowed or underflowed."""
    original = weight.clone()
    undo.append(partial(weight.copy_, original))
    weight.mul_(factors)
    lost = (weight.clone().div_(factors) != original).nonzero(as_tuple=True)
    values = original[lost]
    undo[-1] = lambda: weight.div_(factors).index_put_(lost, values)


def _outputs(model: torch.nn.Module, batch: _calibration.Batch) -> list[Tensor]:
    leaves = tree_leaves(batch.run(model))
    return [t for t in leaves if isinstance(t, Tensor) and t.is_floating_point() and t.numel()]


def _is_same(got: Tensor, want: Tensor, eps: float) -> bool:
    largest = want.nan_to_num(0, 0, 0).abs().max().item()
    return got.shape == want.shape and torch.allclose(got, want, rtol=0, atol=4 * eps * largest)


def _apply_if_equivalent(
    model: Any, changes: list[tuple[Tensor, Tensor]], batch: _calibration.Batch
) -> bool:
    """Makes all changes, or none if the outputs do not stay the same or anything is raised. The
    check finds what a trace cannot see, such as a consumer that works on NumPy arrays."""
    # Only float16 has so narrow a range that a power of two rounds its numbers.
    is_narrow = any(weight.dtype == torch.float16 for weight, _ in changes)
    eps = torch.finfo(torch.float16 if is_narrow else torch.float32).eps
    want, is_kept = _outputs(model, batch), False
    undo: list[Callable[[], Any]] = []
    try:
        for weight, factors in changes:
            _rescale(weight, factors, undo)
        pairs = zip(_outputs(model, batch), want, strict=True)
        is_kept = all(_is_same(*pair, eps) for pair in pairs)
    finally:
        with torch.inference_mode():
            while undo and not is_kept:
                undo.pop()()
    return is_kept


def _note_factors(model: torch.nn.Module, links: list[Link], factors: list[Tensor]) -> None:
    owners = {p.data_ptr(): m for m in model.modules() for p in m.parameters(recurse=False)}
    for link, factor in zip(links, factors, strict=True):
        _rescaling.note(link.producer, outputs=1 / factor)
        for owner in (owners[address] for address in link.consumer_weights.keys() & owners):
            # Another module may have several weights, so it is only marked.
            _rescaling.note(owner, inputs=factor if isinstance(owner, LINEAR) else 1)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _report(seen: str, smoothed: set[str], links: list[Link]) -> str:
    obstacles = Counter(link.obstacle for link in links if link.is_norm and link.obstacle)
    lines = [f"{seen}; smoothed {_counted(len(smoothed), 'layer')}"]
    lines += [f"{_counted(count, 'norm')} not rescaled: {why}" for why, count in obstacles.items()]
    if not smoothed and not obstacles:
        lines.append("no layer that became int8 reads a result that can be rescaled")
    return "\n    ".join(lines)


def smooth(
    model: Any,
    chosen: list[str],
    kept: set[torch.nn.Module],
    batches: list[_calibration.Batch],
    strength: float,
    progress: bool,
) -> tuple[set[str], set[str], str]:
    """Leaves the weights of `kept` alone. Returns the names of the layers whose inputs it has
    smoothed, the names of all whose weights it has rescaled, and a report."""
    layers = {matrices_of(model.get_submodule(name))[0].data_ptr(): name for name in chosen}
    seen = _calibration.describe(batches)
    with _calibration.evaluating(model):
        for batch in batches:
            _calibration.add_decoder_inputs(model, batch)
        links = find_links(model, shown(batches, "Calibrating", "batch", progress))
        fixed = {p.data_ptr() for module in kept for p in module.parameters(recurse=False)}
        for link in links:
            if fixed & {link.producer_weights[0].data_ptr(), *link.consumer_weights}:
                link.block("a weight that would change is skipped, or has an adapter")
        free = [
            link for link in links if not link.obstacle and link.consumer_weights.keys() & layers
        ]
        longest = max(batches, key=lambda batch: batch.main.numel())
        factors = [_factors(link, strength) for link in free]
        if free and not _apply_if_equivalent(model, _changes(free, factors), longest):
            return (
                set(),
                set(),
                f"{seen}; smoothed 0 layers, since that changed the model's outputs",
            )
    _note_factors(model, free, factors)
    smoothed = {
        layers[address] for link in free for address in link.consumer_weights.keys() & layers
    }
    producers = {weight.data_ptr() for link in free for weight in link.producer_weights}
    rescaled = smoothed | {layers[address] for address in producers & layers.keys()}
    return smoothed, rescaled, _report(seen, smoothed, links)
