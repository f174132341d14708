"""From the modules of attention, mixers and feed-forward layers to the branches of a `Block`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from opwright.hf import _private as transformers_private
from opwright.hf.layers import _experts
from opwright.hf.layers._mixers import MAX_TAPS
from opwright.hf.layers._swap import Replacement, UnrecognisedError
from opwright.hf.programs._decoder import (
    Attention,
    Branch,
    DeltaNet,
    GatedNorm,
    Mixer,
    Mlp,
    Moe,
    Norm,
    Projection,
)
from opwright.hf.programs._read_qwen4 import read_indexer
from opwright.hf.programs._rotary import Rotary
from opwright.hf.programs._source import DecoderSource
from opwright.nn._quant_linear import block_size_for

# The frequencies of the first group are fixed. Those of the second depend on the positions.
_FIXED_ROPE_TYPES = "default", "linear", "yarn", "llama3", "proportional"
_DYNAMIC_ROPE_TYPES = "dynamic", "longrope"


def read_branches(source: DecoderSource, module: Any, index: int) -> tuple[Branch, ...]:
    """Of a child of layer `index`. A shared expert is a branch of its own."""
    feed_forward = "MLP", "MoeBlock", "MoE"
    kind = source.kind(module, "Attention", "Mixer", "MambaLayer", "GatedDeltaNet", *feed_forward)
    if kind in feed_forward:
        is_routed = source.has_child(module, "experts")
        return _moe(source, module) if is_routed else (read_mlp(source, module),)
    if source.attribute(module, "layer_idx") != index:
        raise source.refusal(module, "uses the cache of another layer")
    if kind == "Attention":
        return (read_attention(source, module, index),)
    return ((_delta_net if kind == "GatedDeltaNet" else _mixer)(source, module),)


# ---- Attention ----


def read_attention(source: DecoderSource, module: Any, index: int) -> Attention:
    family = source.family
    if not source.attribute(module, "is_causal"):
        raise source.refusal(module, "is not causal")
    scale = source.attribute(module, "scaling")
    softcap = None  # sdpa ignores it, in the versions of transformers that allow the pair
    is_eager = transformers_private.attention_implementation_of(source.model.config) == "eager"
    if family.has_softcap and is_eager:
        softcap = source.attribute(module, "attn_logit_softcapping")
    if not scale or (softcap is not None and softcap <= 0):  # the op takes 0 for its default
        raise source.refusal(module, f"has the scale {scale} and the softcap {softcap}")
    qkv = tuple(source.projection(module, name) for name in family.qkv)
    output = source.projection(module, family.attention_output)
    width = source.attribute(module, "head_dim")
    heads = output.inputs // width
    qk_norms = None
    if family.has_qk_norms:
        qk_norms = source.norm(module, "q_norm"), source.norm(module, "k_norm")
    is_rotated = not family.has_rope_switch or source.attribute(module, "use_rope")
    rotary = _rotary_index(source, index) if is_rotated else None
    q_heads = 2 * heads if family.has_attention_gate else heads
    return Attention(
        qkv=qkv,
        output=output,
        heads=heads,
        groups=(sum(projection.outputs for projection in qkv) // width - q_heads) // 2,
        key_width=width,
        value_width=width,
        scale=float(scale),
        window=_window(source, index),
        softcap=softcap,
        sinks=source.tensor(module, "sinks") if family.has_sinks else None,
        qk_norms=qk_norms,
        rotary=rotary,
        is_gated=family.has_attention_gate,
        indexer=read_indexer(source, module, index) if family.has_indexer else None,
    )


def _window(source: DecoderSource, index: int) -> int | None:
    """From the config, as the model's masks have it."""
    if source.family.windows == "none":
        return None
    window: int | None = source.option("sliding_window")
    if source.family.windows == "typed":
        layer_type = source.option("layer_types")[index]
        if layer_type == "full_attention":
            return None
        if layer_type != "sliding_attention" or window is None:
            raise UnrecognisedError(f"its layer {index} is a {layer_type} without a window")
    if window is not None and window < 1:
        raise UnrecognisedError(f"its config has sliding_window={window}")
    return window


def rotary_module(source: DecoderSource) -> Any:
    """None for a model without one."""
    if source.family.is_rotary and source.has_child(source.model, "rotary_emb"):
        return source.child(source.model, "rotary_emb", "RotaryEmbedding")
    return None


def _rotary_index(source: DecoderSource, index: int) -> int | None:
    if (module := rotary_module(source)) is None:
        return None
    layer_type = source.option("layer_types")[index] if source.family.has_rotary_by_type else None
    if layer_type not in source.rotaries:
        source.rotaries[layer_type] = _rotary(source, module, layer_type)
    return list(source.rotaries).index(layer_type)


def _rotary(source: DecoderSource, module: Any, layer_type: str | None) -> Rotary:
    rope_type, prefix = source.attribute(module, "rope_type"), ""
    if layer_type:
        rope_type, prefix = rope_type.get(layer_type), f"{layer_type}_"
    if rope_type in _DYNAMIC_ROPE_TYPES or (source.family.has_mscales and rope_type != "default"):
        return Rotary(module, layer_type, getattr(module, f"{prefix}inv_freq"), is_dynamic=True)
    if rope_type not in _FIXED_ROPE_TYPES:
        raise source.refusal(module, f"has the rope type {rope_type!r}")
    source.attribute(module, f"{prefix}attention_scaling")  # it is part of the tables
    return Rotary(module, layer_type, source.tensor(module, f"{prefix}inv_freq"), is_dynamic=False)


# ---- Mixers ----


def _convolution(source: DecoderSource, mixer: Any) -> tuple[Tensor, Tensor | None]:
    """The taps [channels, w] and the bias."""
    conv = source.child(mixer, "conv1d", nn.Conv1d)
    taps = source.floats(conv, "weight").detach()[:, 0]
    if taps.shape[1] > MAX_TAPS:
        raise source.refusal(conv, f"has over {MAX_TAPS} taps")
    return taps, source.optional_tensor(conv, "bias")


def _delta_net(source: DecoderSource, module: Any) -> DeltaNet:
    taps, bias = _convolution(source, module)
    key_heads, heads, K, V = (
        source.attribute(module, name)
        for name in ("num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim")
    )
    norm = source.child(module, "norm", "RMSNormGated")
    if (gate := source.attribute(norm, "activation")) not in ("silu", "swish", "sigmoid"):
        raise source.refusal(norm, f"has the activation {gate!r}")
    return DeltaNet(
        inputs=tuple(source.projection(module, name) for name in source.family.delta_inputs),
        output=source.projection(module, "out_proj"),
        conv_shape=(taps.shape[0], taps.shape[1]),
        recurrent_shape=(heads, K, V),
        key_heads=key_heads,
        conv_weight=taps,
        conv_bias=bias,
        conv_activation=source.named_activation(module, "activation"),
        A_log=source.tensor(module, "A_log"),
        dt_bias=source.tensor(module, "dt_bias"),
        norm=Norm(source.tensor(norm, "weight"), source.attribute(norm, "variance_epsilon")),
        gate_activation="sigmoid" if gate == "sigmoid" else "silu",
    )


def _mixer(source: DecoderSource, module: Any) -> Mixer:
    if (activation := source.attribute(module, "activation")) not in ("silu", "swish"):
        raise source.refusal(module, f"has the activation {activation!r}")
    source.pass_over(source.child(module, "act"))
    taps, bias = _convolution(source, module)
    heads, P, N, groups = (
        source.attribute(module, name)
        for name in ("num_heads", "head_dim", "ssm_state_size", "n_groups")
    )
    low, high = source.attribute(module, "time_step_limit")
    first_head = sum(map(len, source.log_rates))
    source.log_rates.append(source.tensor(module, "A_log"))
    return Mixer(
        input=source.projection(module, "in_proj"),
        output=source.projection(module, "out_proj"),
        conv_shape=(taps.shape[0], taps.shape[1]),
        recurrent_shape=(heads, P, N),
        groups=groups,
        conv_weight=taps,
        conv_bias=bias,
        first_head=first_head,
        # Programs keep views of these, and `swap_tensors` refuses a parameter that has one.
        D=source.tensor(module, "D").detach(),
        dt_bias=source.tensor(module, "dt_bias").detach(),
        dt_limit=(float(low), float(high)),
        norm=_gated_norm(source, module),
    )


def _gated_norm(source: DecoderSource, mixer: Any) -> GatedNorm | None:
    has_options = source.family.has_gated_norm_options
    if has_options and not source.attribute(mixer, "mamba_rms_norm"):
        return None
    module = source.child(mixer, "norm", "RMSNormGated")
    weight, eps = source.tensor(module, "weight"), source.attribute(module, "variance_epsilon")
    if not has_options:
        return GatedNorm(weight, eps, source.attribute(module, "group_size"), is_before_gate=False)
    group_size = len(weight) // source.attribute(module, "n_groups")
    return GatedNorm(weight, eps, group_size, bool(source.attribute(module, "norm_before_gate")))


# ---- Feed-forward layers ----


def read_mlp(source: DecoderSource, module: Any) -> Mlp:
    *first, down = (source.projection(module, name) for name in source.family.mlp)
    return Mlp(tuple(first), down, source.activation(module, source.family.mlp_activation))


def _moe(source: DecoderSource, module: Any) -> tuple[Branch, ...]:
    family, latent = source.family, None
    router, routing = _router(source, source.child(module, family.router, "Router"))
    if (
        family.has_latent_experts
        and type(source.child(module, "fc1_latent_proj")) is not nn.Identity
    ):
        into, back = (source.projection(module, f"fc{n}_latent_proj") for n in (1, 2))
        latent = into, back
    width = latent[0].outputs if latent else router.inputs
    weights, options = _experts_of(source, source.child(module, "experts", "Experts"), width)
    routed = Moe(router, routing, weights, options, family.has_sigmoid_router, latent)
    if family.shared_expert is None:
        return (routed,)
    shared = read_mlp(source, source.child(module, family.shared_expert, "MLP"))
    if family.has_shared_expert_gate:
        shared = replace(shared, output_gate=source.projection(module, "shared_expert_gate"))
    return routed, shared


def _router(source: DecoderSource, module: Any) -> tuple[Projection, dict[str, Any]]:
    family = source.family
    routing = {"top_k": source.attribute(module, "top_k"), "normalize": True}
    if family.has_sparsemixer:
        routing = {"jitter_eps": source.attribute(module, "router_jitter_noise")}
    if family.has_norm_topk_prob:
        routing["normalize"] = bool(source.attribute(module, "norm_topk_prob"))
    if family.has_sigmoid_router:
        routing |= {
            "scoring": "sigmoid",
            "bias": source.tensor(module, "e_score_correction_bias"),
            "scale": source.attribute(module, "routed_scaling_factor"),
            "num_groups": source.attribute(module, "num_group"),
            "top_groups": source.attribute(module, "topk_group"),
            "group_top_k": 2,
        }
    weight = (source.tensor if family.has_sigmoid_router else source.floats)(module, "weight")
    bias = source.optional_tensor(module, "bias")
    return Projection(weight.shape[1], weight.shape[0], weight, bias), routing


def _experts_of(source: DecoderSource, module: Any, width: int) -> tuple[tuple[Tensor, ...], Any]:
    """`Moe.weights` and `Moe.options`."""
    if source.has_child(module, "act_fn"):
        source.activation(module, "act_fn")
    for name in filter(vars(module).get, ("alpha", "limit")):  # gpt-oss's, which `recognise` reads
        source.attribute(module, name)
    is_swapped = isinstance(module, Replacement)
    settings = module._opwright if is_swapped else _experts.Experts.recognise(module)
    if not settings["activation"]:
        raise source.refusal(module, "has an activation of its own")
    names = _experts.weight_names(module)
    first_bias, second_bias = (source.optional_tensor(module, f"{name}_bias") for name in names)
    options = {"gate_up_bias": first_bias, "down_bias": second_bias, **settings["activation"]}
    if isinstance(module, _experts.GroupExperts):
        options["activations"] = source.attribute(module, "activations")
        return tuple(source.packed(module, name) for name in names), options
    if not isinstance(module, _experts.QuantExperts):
        matrices = (source.floats(module, name).detach() for name in names)
        return tuple(_experts.as_out_by_in(module, matrix) for matrix in matrices), options
    for name in names:
        source.tensor(module, name)
        source.tensor(module, f"{name}_scale")
    return tuple(_experts.codes_and_scales(module)), options | {"block_size": block_size_for(width)}
