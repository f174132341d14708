"""What the Mamba layers share: their marks, their initial step sizes, and the ways of states."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from opwright._torch import recomputation
from opwright.nn._float32 import KeepsFloat32
from opwright.nn._mamba_state import MambaState

Shapes = list[tuple[int, ...]]
StepRange = tuple[float, float, float]  # dt_min, dt_max and dt_init_floor


class Mixer(KeepsFloat32):
    """A subclass has `_mix`, and the shapes of its states.

    A *cache* is a state as upstream has it: plain tensors of its shapes, updated in place.
    """

    _undecayed: ClassVar[tuple[str, ...]]  # the parameters that are marked `_no_weight_decay`
    _step_range: StepRange = 1e-3, 0.1, 1e-4
    layer_idx: int | None = None
    D: torch.nn.Parameter

    def __init__(self, d_model: int, d_state: int, expand: float, layer_idx: int | None) -> None:
        super().__init__()
        self.d_model, self.d_state, self.expand = d_model, d_state, expand
        self.d_inner, self.layer_idx = int(expand * d_model), layer_idx
        check_sizes(d_model=d_model, d_state=d_state, **{"expand * d_model": self.d_inner})

    # ---- Parameters ----

    def reset_parameters(self) -> None:
        """Of the layer and its children, as the constructor's arguments say."""
        for child in self.children():
            if reset := getattr(child, "reset_parameters", None):
                reset()
        self._initialise()

    def _initialise(self) -> None:
        raise NotImplementedError

    def _mark(self) -> None:
        """PyTorch drops a parameter's attributes whenever it copies or replaces it."""
        for name, parameter in self.named_parameters(recurse=False):
            if name in self._undecayed:
                vars(parameter).setdefault("_no_weight_decay", True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._mark()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._mark()

    # ---- States ----

    def _state_shapes(self, batch_size: int) -> Shapes:
        raise NotImplementedError

    def _cache_shapes(self, batch_size: int) -> Shapes:
        raise NotImplementedError

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def new_state(self, batch_size: int) -> MambaState:
        """The state before any token, in float32."""
        shapes = self._state_shapes(batch_size)
        return MambaState([self.D.new_zeros(shape, dtype=torch.float32) for shape in shapes])

    # ---- Calls ----

    def _mix(
        self, u: Tensor, past: Sequence[Tensor], **packing: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The result, and the tensors that follow `past`: new ones, or itself after a step.

        Without a state, both are empty.
        """
        raise NotImplementedError

    def _can_step(self, projected: Tensor) -> bool:
        """The steps work in place, and so have no gradient."""
        trains = projected.requires_grad or (
            torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
        )
        return projected.shape[1] == 1 and not trains

    def _run(self, u: Tensor, state: Any, params: Any, **packing: Tensor | None) -> Tensor:
        name = type(self).__name__
        if not (state is None or isinstance(state, MambaState)):
            raise TypeError(f"{name}: `state` must come from new_state, got {type(state).__name__}")
        if state and params is not None:
            raise TypeError(f"{name}: give `state` or `inference_params`, not both")
        if params is not None:
            return self._run_on_params(u, params, **packing)
        rows = self._count_sequences(u, **packing)
        if not state:
            return self._mix(u, (), **packing)[0]
        if [tuple(tensor.shape) for tensor in state.tensors] != self._state_shapes(rows):
            raise ValueError(f"{name}: `state` was made for another batch size or shape of layer")
        out, finals = self._mix(state._unless_recomputed(u, self), state.tensors, **packing)
        pairs = zip(state.tensors, finals, strict=True)
        state._tensors = [old if new is old else new.detach().float() for old, new in pairs]
        return out

    def _count_sequences(
        self, u: Tensor, seq_idx: Tensor | None = None, cu_seqlens: Tensor | None = None
    ) -> int:
        """Those that have a row in a state."""
        name = type(self).__name__
        if u.ndim != 3 or u.shape[2] != self.d_model:
            raise ValueError(f"{name}: `u` must be [b, S, {self.d_model}], got {list(u.shape)}")
        if seq_idx is not None and seq_idx.shape != u.shape[:2]:
            raise ValueError(
                f"{name}: `seq_idx` must be [b, S] = {list(u.shape[:2])}, got {list(seq_idx.shape)}"
            )
        if cu_seqlens is None:
            return u.shape[0]
        if u.shape[0] != 1 or cu_seqlens.ndim != 1 or not cu_seqlens.shape[0]:
            raise ValueError(
                f"{name}: `cu_seqlens` must be [n + 1], with a batch of 1; "
                f"got {list(cu_seqlens.shape)} and {u.shape[0]}"
            )
        return cu_seqlens.shape[0] - 1

    def _run_on_params(self, u: Tensor, params: Any, **packing: Tensor | None) -> Tensor:
        name = type(self).__name__
        if not hasattr(params, "key_value_memory_dict"):
            got = type(params).__name__
            raise TypeError(f"{name}: `inference_params` must be an InferenceParams, got {got}")
        if self.layer_idx is None:
            raise ValueError(f"{name}: `inference_params` needs a layer made with `layer_idx`")
        if getattr(params, "batch_size_offset", 0):
            raise ValueError(f"{name}: `batch_size_offset` must be 0; a cache serves one batch")
        if params.seqlen_offset > 0:
            packing = _continued(u, **packing)
        rows = self._count_sequences(u, **packing)
        cache = params.key_value_memory_dict.get(self.layer_idx)
        if cache is None:
            cache = self.allocate_inference_cache(rows, 0)
        self._check_cache(cache, rows, f"entry {self.layer_idx} of `inference_params`")
        u = recomputation.unless_recomputed(u, name, "inference_params")
        out = self._run_on_cache(u, cache, params.seqlen_offset > 0, **packing)
        params.key_value_memory_dict[self.layer_idx] = cache
        return out

    def _step_on_cache(self, u: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        tokens = u[:, None] if u.ndim == 2 else u
        self._check_cache(cache, self._count_sequences(tokens), "the states of `step`")
        tokens = recomputation.unless_recomputed(tokens, type(self).__name__, "ssm_state")
        return self._run_on_cache(tokens, cache, True).reshape(u.shape), *cache

    def _check_cache(self, cache: Sequence[Tensor], rows: int, what: str) -> None:
        """All of it, before a step writes the first tensor."""
        name = type(self).__name__
        shapes, wanted = [tuple(tensor.shape) for tensor in cache], self._cache_shapes(rows)
        if shapes != wanted and shapes != self._state_shapes(rows):
            raise ValueError(
                f"{name}: {what} must have the shapes {wanted} for {rows} sequences, got {shapes}"
            )
        for tensor in cache:
            if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
                raise TypeError(
                    f"{name}: {what} must be float32, bfloat16 or float16, got {tensor.dtype}"
                )

    def _run_on_cache(
        self, u: Tensor, cache: Sequence[Tensor], continues: bool, **packing: Tensor | None
    ) -> Tensor:
        past = cache
        if not continues:
            past = [torch.zeros_like(tensor) for tensor in cache]
        elif torch.is_grad_enabled():  # autograd saves them, and the cache is overwritten
            past = [tensor.detach().clone() for tensor in cache]
        out, finals = self._mix(u, past, **packing)
        with torch.no_grad():
            for tensor, final in zip(cache, finals, strict=True):
                if final is not tensor:
                    tensor.copy_(final)
        return out


def _continued(
    u: Tensor, seq_idx: Tensor | None = None, cu_seqlens: Tensor | None = None
) -> dict[str, Tensor | None]:
    """The packing of a call after the prompt.

    As upstream, a token for each sequence ignores it, since callers may still pass the prompt's.
    The first sequence of `seq_idx` is the one that continues, which the ops know as number 0.
    """
    rows = u.shape[:1] if cu_seqlens is None else (cu_seqlens.numel() - 1,)
    if u.shape[:2] == (*rows, 1):
        return {}
    if seq_idx is not None:
        seq_idx = seq_idx - seq_idx[..., :1]
    return {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens}


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, got {size}")


def count_heads(width: int, name: str, headdim: int, ngroups: int) -> int:
    check_sizes(headdim=headdim, ngroups=ngroups)
    if width % (headdim * ngroups):
        raise ValueError(f"headdim * ngroups = {headdim * ngroups} must divide {name} = {width}")
    return width // headdim


def step_range(dt_min: float, dt_max: float, dt_init_floor: float) -> StepRange:
    if not 0 < dt_min <= dt_max < math.inf:
        raise ValueError(f"expected 0 < dt_min <= dt_max, got {dt_min} and {dt_max}")
    return dt_min, dt_max, dt_init_floor


def draw_step_biases(bias: Tensor, steps: StepRange) -> None:
    """Their softplus is log-uniform in [dt_min, dt_max], and at least dt_init_floor."""
    least, most, floor = steps
    step = torch.empty_like(bias, dtype=torch.float32).uniform_(math.log(least), math.log(most))
    step = step.exp().clamp(min=floor)
    bias.copy_(step + (-(-step).expm1()).log())


def float32_parameter(*shape: int, device: Any) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(shape, device=device, dtype=torch.float32))
