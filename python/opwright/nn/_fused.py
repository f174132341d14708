"""Child modules that are never called, since an op does their work from their weights."""

from __future__ import annotations

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from opwright._torch import private


def check_plain(layer: torch.nn.Module, name: str, kind: type[torch.nn.Module]) -> None:
    """Refuses a child with a forward of its own, such as an adapter, which would have no effect."""
    found = type(getattr(layer, name))
    if found.forward is not kind.forward:
        raise TypeError(
            f"{type(layer).__name__}: only the weights of `{name}` are used, so it must be a plain "
            f"{kind.__name__}, got {found.__module__}.{found.__name__}; "
            "torch.nn.utils.parametrize can adapt them"
        )


def refresh_weights(*children: torch.nn.Module | None) -> None:
    """Pruning and the older norms of torch.nn.utils compute `weight` just before each call."""
    for child in children:
        if child is None:
            continue
        for hook in private.forward_pre_hooks_of(child).values():
            if isinstance(hook, (BasePruningMethod, SpectralNorm, WeightNorm)):
                hook(child, ())
