"""The modules behind transformers' experts interface."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import opwright
from opwright._torch import private as torch_private
from opwright.hf import _private as transformers_private
from opwright.hf.layers._amx import amx_is_faster
from opwright.hf.layers._derivatives import is_transformed
from opwright.hf.layers._swap import (
    Replacement,
    UnrecognisedError,
    can_run,
    fixed_randn,
    needs_grad,
    results_match,
    swap,
)
from opwright.nn._casts import keeping_dtypes
from opwright.nn._codes import FrozenCodes, frozen, plain
from opwright.nn._group_weights import HoldsGroups, Matrices, buffer_for
from opwright.nn._groups import Groups
from opwright.nn._loading import State, faults_of_codes, faults_of_shape
from opwright.nn._quant_linear import block_size_for


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def as_out_by_in(module: Any, weight: Tensor) -> Tensor:
    """Converts the module's layout to [E, outputs, inputs]. It is its own inverse."""
    return weight.mT if module.is_transposed else weight


def _biases(module: Any) -> list[Tensor | None]:
    return [
        getattr(module, f"{name}_bias") if module.has_bias else None
        for name in weight_names(module)
    ]


def activate(module: Any, projected: Tensor) -> Any:
    if module.has_gate:
        return transformers_private.apply_gate(module, projected)
    return module.act_fn(projected)


def _activations(module: Any) -> Iterator[dict[str, Any]]:
    """What the module's activation might be, as arguments of `moe_experts`."""

    def numbers(name: str) -> list[float]:
        owners = module, getattr(module, "act_fn", None)
        found = (getattr(owner, key, None) for owner in owners for key in (name, f"swiglu_{name}"))
        return [number for number in found if isinstance(number, (int, float))]

    choices: dict[str, Any] = {
        "gate_layout": ("concatenated", "interleaved") if module.has_gate else ("none",),
        "activation": ("silu", "gelu", "gelu_tanh", "relu", "relu2"),
        "alpha": (*numbers("alpha"), 1.0),
        "limit": (*numbers("limit"), None),
        "up_offset": (0.0, 1.0),
        "limit_after_activation": (False, True),
    }
    for values in itertools.product(*choices.values()):
        yield dict(zip(choices, values, strict=True))


def _fused_activation(module: Any) -> dict[str, Any] | None:
    """The arguments of `moe_experts` that reproduce the module's activation, or None.

    Each candidate runs as one expert with identity matrices, on inputs that exceed any clamp.
    """
    own = {*weight_names(module), *(f"{name}_bias" for name in weight_names(module))}
    if (
        getattr(module, "has_post_expert_norm", False)
        or dict(module.named_parameters()).keys() - own
    ):
        return None
    width, hidden = 16, 8 if module.has_gate else 16
    x = (
        fixed_randn(64, width)
        * torch.logspace(-1, 4, 64, dtype=torch.float32, device="cpu")[:, None]
    )
    identity, ones = torch.eye(width, dtype=x.dtype, device="cpu")[None], x.new_ones(len(x), 1)
    matrices = identity, identity[..., :hidden]

    def ours(settings: dict[str, Any]) -> Any:
        return opwright.moe_experts(x, ones.long() - 1, ones, *matrices, **settings)[:, :hidden]

    def scaled(function: Callable[[], Tensor]) -> Tensor:
        return function() / x.abs().amax(1, keepdim=True).clamp(min=1)

    theirs = cache(partial(scaled, partial(activate, module, x)))
    return next(
        (
            s
            for s in _activations(module)
            if results_match(partial(scaled, partial(ours, s)), theirs)
        ),
        None,
    )


def first_half(module: Any, rows: Tensor, offsets: Tensor) -> Tensor:
    """The inputs of the second matrix, from rows that are sorted by expert."""
    first = as_out_by_in(module, getattr(module, weight_names(module)[0]))
    projected = opwright.grouped_matmul(rows, first, offsets, _biases(module)[0])
    hidden: Tensor = activate(module, projected)
    return hidden.to(rows.dtype)


def _run_unfused(module: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Two grouped GEMMs, with the module's own activation between them."""
    second = as_out_by_in(module, module.down_proj)
    rows, offsets, _, row_of_route = opwright.moe_permute(x, index, len(second))
    rows = first_half(module, rows, offsets)
    rows = opwright.grouped_matmul(rows, second, offsets, _biases(module)[1])
    if getattr(module, "has_post_expert_norm", False):
        experts = torch.bucketize(torch.arange(len(rows)), offsets[1:-1], right=True)
        rows = transformers_private.apply_post_expert_norm(module, rows, experts)
    return opwright.moe_unpermute(rows, row_of_route, weights)


class Experts(Replacement, kind="experts"):
    label = "experts"
    down_proj: Tensor

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        is_named_so = type(module).__name__.endswith("Experts")
        return is_named_so or transformers_private.has_gate_function(module)

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        defined_in = getattr(type(module).forward, "__globals__", {}).get("__name__")
        if defined_in != "transformers.integrations.moe":
            raise UnrecognisedError("it does not use transformers' experts interface")
        transformers_private.check_experts(module)
        flags = {name for name, value in vars(module).items() if value is True}
        known = {"has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated"}
        for flag in sorted(flags - known - {transformers_private.INITIALIZED_FLAG}):
            if flag.lstrip("_").startswith(("has_", "is_")):
                raise UnrecognisedError(f"we do not know its flag `{flag}`")
        weights = [getattr(module, name, None) for name in weight_names(module)]
        if not all(torch.is_tensor(weight) and weight.ndim == 3 for weight in weights):
            raise UnrecognisedError("its weights are not stacked matrices")
        return {"activation": _fused_activation(module)}

    def describe(self) -> str:
        return (
            self.label if self._opwright["activation"] else "experts, around their own activation"
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        rows_per_expert = top_k_index.numel() // max(len(self.down_proj), 1)
        if (
            not can_run(hidden_states, self.down_proj)
            or amx_is_faster(self.down_proj.dtype, rows_per_expert)
            or is_transformed()
        ):
            return self._original.forward(self, hidden_states, top_k_index, top_k_weights)
        routes = hidden_states.to(self.down_proj.dtype), top_k_index, top_k_weights
        with _without_autocast():
            if not self._opwright["activation"]:
                return _run_unfused(self, *routes).to(hidden_states.dtype)
            matrices = (as_out_by_in(self, getattr(self, name)) for name in weight_names(self))
            out = opwright.moe_experts(*routes, *matrices, **_options(self, *_biases(self)))
        return out.to(hidden_states.dtype)


def _without_autocast() -> AbstractContextManager[Any]:
    """transformers' grouped GEMMs ignore autocast, so they keep the range of their weights."""
    is_on = torch.is_autocast_enabled("cpu")
    return torch.autocast("cpu", enabled=False) if is_on else nullcontext()


def _options(module: Any, first_bias: Tensor | None, second_bias: Tensor | None) -> dict[str, Any]:
    return {"gate_up_bias": first_bias, "down_bias": second_bias, **module._opwright["activation"]}


def codes_and_scales(module: Any) -> Iterator[Tensor]:
    for name in weight_names(module):
        yield as_out_by_in(module, plain(getattr(module, name)))
        yield getattr(module, f"{name}_scale").flatten(1)


def _run_int8(module: Any, *inputs: Any) -> Any:
    """`inputs` are the routes, the codes and scales of both matrices, and the two biases."""
    options = _options(module, *inputs[-2:])
    options["block_size"] = block_size_for(inputs[0].shape[-1])
    with _without_autocast():
        return opwright.quant_moe_experts(*inputs[:-2], **options)


class _StraightThrough(torch.autograd.Function):
    """Backward runs float experts on dequantized weights, made for one layer at a time."""

    @staticmethod
    def forward(ctx: Any, module: Any, *inputs: Any) -> Any:
        ctx.module = module
        ctx.save_for_backward(*inputs)  # the weights too: the module may have others by then
        return _run_int8(module, *inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs: Any = [
            t.detach().float().requires_grad_(needed)
            if t is not None and t.is_floating_point()
            else t
            for t, needed in zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        ]
        x, index, weights, first, first_scale, second, second_scale, *biases = inputs
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            matrices = first * first_scale[..., None], second * second_scale[..., None]
            out = opwright.moe_experts(
                x, index, weights, *matrices, **_options(ctx.module, *biases)
            )
        torch.autograd.backward(out, grad.float())
        return None, *(t if t is None else t.grad for t in inputs)


class QuantExperts(Replacement, kind="quant_experts"):
    """Each weight is int8 under its own name and shape, with a float32 `<name>_scale` that has 1
    in place of the inputs."""

    label = "experts, W8A8"
    _holds_codes = True  # for opwright.nn, which cannot import this class

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        routes = hidden_states, top_k_index, top_k_weights
        inputs = *routes, *codes_and_scales(self), *_biases(self)
        run: Any = _StraightThrough.apply if needs_grad(*inputs) else _run_int8
        return run(self, *inputs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`half()`, `to(dtype)` and `type()` convert the biases alone."""
        fixed = [getattr(self, name + end) for name in weight_names(self) for end in ("", "_scale")]

        def convert(tensor: Tensor) -> Tensor:
            """PyTorch may make a new Parameter of the result, which it cannot of a subclass."""
            result = keeping_dtypes(fn, *fixed)(tensor)
            return plain(result) if isinstance(result, FrozenCodes) else result

        self._original._apply(self, convert, recurse)
        self._freeze()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch_private.check_quantized_layers()
        self._original.__setstate__(self, state)
        self._freeze()

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._freeze()

    def _freeze(self) -> None:
        """Wraps the codes again after PyTorch has replaced them by plain parameters."""
        parameters = torch_private.parameters_of(self)
        for name in weight_names(self):
            codes = parameters.get(name)
            if codes is not None and not isinstance(codes, FrozenCodes):
                parameters[name] = frozen(codes)

    def _faults(self, state: State, prefix: str) -> Iterator[str]:
        yield from super()._faults(state, prefix)
        for name, bias in zip(weight_names(self), _biases(self), strict=True):
            shapes = getattr(self, name).shape, getattr(self, f"{name}_scale").shape
            yield from faults_of_codes(state, prefix + name, *shapes)
            if bias is not None:
                yield from faults_of_shape(state, f"{prefix}{name}_bias", bias.shape)

    def _load_checked(
        self, state: State, prefix: str, assign: bool, missing_keys: list[str]
    ) -> None:
        for key in state.keys() & {f"{prefix}{name}_scale" for name in weight_names(self)}:
            state[key] = state[key].detach().float()


def _in_module_layout(
    module: Any, codes: Tensor, scale: Tensor
) -> tuple[torch.nn.Parameter, Tensor]:
    """From codes [E, outputs, inputs] and scales [E, outputs]."""
    return frozen(as_out_by_in(module, codes)), as_out_by_in(module, scale[..., None])


def set_codes(module: Any, name: str, codes: Tensor, scale: Tensor) -> None:
    codes, scale = _in_module_layout(module, codes, scale)
    setattr(module, name, codes)
    module.register_buffer(f"{name}_scale", scale)


def quantize(module: Any) -> None:
    """The module is float until both matrices are ready, and then int8 at once."""
    parameters = torch_private.parameters_of(module).copy()
    buffers = torch_private.buffers_of(module).copy()
    for name in weight_names(module):
        weight = as_out_by_in(module, getattr(module, name).detach())
        held = _in_module_layout(module, *opwright.quantize_per_token(weight))
        parameters[name], buffers[f"{name}_scale"] = held
    tables = torch_private.as_attributes(parameters=parameters, buffers=buffers)
    swap(module, QuantExperts, module._opwright, **tables)


# ---- Low-bit experts ----


class GroupExperts(HoldsGroups, Replacement, kind="group_experts"):
    """In place of each weight it has a stack of packed matrices [E, outputs, .]."""

    activations = "int8"

    def describe(self) -> str:
        formats = dict.fromkeys(form.describe() for form in self._forms.values())
        return f"experts, {' and '.join(formats)}"

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        routes = hidden_states, top_k_index, top_k_weights
        stacks = (getattr(self, buffer_for(name)) for name in weight_names(self))
        options = _options(self, *_biases(self))
        options["activations"] = self.activations
        with _without_autocast():
            return opwright.group_moe_experts(*routes, *stacks, **options)

    def _reduce_sharing(self) -> tuple[Any, ...]:
        return self._reduce_to(super()._reduce_sharing()[-1])


def set_groups(module: Any, gate_up: Iterable[Groups], down: Iterable[Groups]) -> None:
    """The module is float until both stacks are ready, and then low-bit at once. Its float weights
    may be on the meta device. An `UnrecognisedError` says why its code cannot run so.

    Args:
        gate_up: For each expert [outputs, inputs], with the rows in the module's own gate layout.
    """
    torch_private.check_quantized_layers()
    settings = module._opwright if isinstance(module, Experts) else Experts.recognise(module)
    if not settings["activation"]:
        raise UnrecognisedError("low-bit experts cannot run its activation")
    parameters = torch_private.parameters_of(module).copy()
    buffers, forms = torch_private.buffers_of(module).copy(), {}
    for name, parts in zip(weight_names(module), (gate_up, down), strict=True):
        shape = as_out_by_in(module, parameters.pop(name)).shape
        stack = Matrices.stacking(parts, shape[0])
        if stack.shape != shape:
            raise ValueError(f"`{name}` must be {list(shape)}, got {list(stack.shape)}")
        buffers[buffer_for(name)], forms[name] = stack
    torch_private.omit_from_state_dict(module, map(buffer_for, forms))
    tables = torch_private.as_attributes(parameters=parameters, buffers=buffers)
    swap(module, GroupExperts, settings, _forms=forms, **tables)
