"""From a base model of transformers to a `Decoder`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn
from transformers import activations
from transformers.pytorch_utils import Conv1D

from opwright._torch import private as torch_private
from opwright.hf.layers import _experts
from opwright.hf.layers._swap import Replacement, UnrecognisedError, original_of
from opwright.hf.programs._decoder import (
    Attention,
    Block,
    Branch,
    Decoder,
    Embedding,
    GatedNorm,
    Layer,
    Mixer,
    Mlp,
    Moe,
    Norm,
    Projection,
)
from opwright.hf.programs._families import FAMILIES, BlockNames, Family
from opwright.hf.programs._rotary import Rotary
from opwright.hf.programs._source import Source
from opwright.nn import QuantLinear
from opwright.nn._quant_linear import block_size_for

_ACTIVATIONS: dict[type, str] = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "relu2",
}

# The frequencies of the first group are fixed. Those of the second depend on the positions.
_FIXED_ROPE_TYPES = "default", "linear", "yarn", "llama3", "proportional"
_DYNAMIC_ROPE_TYPES = "dynamic", "longrope"

_MAX_TAPS = 64  # of `causal_conv1d_fn`


def family_of(model: Any) -> Family | None:
    """None unless it is one of the base models that we know."""
    cls = original_of(model)
    family = FAMILIES.get(cls.__name__)
    is_theirs = family and cls.__module__.startswith("transformers.models.")
    return family if is_theirs and cls is getattr(transformers, cls.__name__, None) else None


def read_decoder(model: Any) -> Decoder:
    """Copies no weights. An `UnrecognisedError` says what `step` could not reproduce."""
    if (family := family_of(model)) is None:
        raise UnrecognisedError(f"there is no step for {type(model).__name__}")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < family.since:
        raise UnrecognisedError("its step needs transformers {}.{}".format(*family.since))
    return _Reader(model, family).decoder()


class _Reader(Source):
    def __init__(self, model: Any, family: Family) -> None:
        super().__init__(model)
        self.model, self.family = model, family
        self.rotaries: dict[str | None, Rotary] = {}
        self.log_rates: list[torch.Tensor] = []

    def decoder(self) -> Decoder:
        model, family = self.model, self.family
        if not self.option("is_causal", True):
            raise UnrecognisedError("its attention is not causal")
        for key in family.refused:
            if (value := self.option(key)) is not None and value is not False:
                raise UnrecognisedError(f"its config has {key}={value}")
        embedding = self.embedding()
        self.dtype = embedding.weight.dtype
        stack = self.child(model, family.layers)
        if len(stack) != self.option("num_hidden_layers"):
            raise UnrecognisedError("its config has another number of layers")
        layers = tuple(self.layer(layer, index) for index, layer in enumerate(stack))
        norm = self.norm(self.child(model, family.final_norm))
        residual_dtype = self.residual_dtype(stack)
        self.rotary_module()  # even if no layer uses it
        self.check_the_rest()
        # These run as they are, and replace their own buffers.
        dynamic = {rotary.module for rotary in self.rotaries.values() if rotary.is_dynamic}
        return Decoder(
            dtype=self.dtype,
            residual_dtype=residual_dtype,
            width=embedding.weight.shape[1],
            embedding=embedding,
            rotaries=tuple(self.rotaries.values()),
            log_rates=tuple(self.log_rates),
            layers=layers,
            norm=norm,
            positions_follow_cache=family.positions_follow_cache,
            modules=tuple(module for module in model.modules() if module not in dynamic),
            tensors=tuple(self.tensors),
            attributes=tuple(self.attributes),
            config_keys=tuple(self.config_keys),
        )

    def residual_dtype(self, stack: Any) -> torch.dtype:
        layers = stack if self.family.has_float32_residual else ()
        flags = [self.attribute(layer, "residual_in_fp32") for layer in layers]
        return torch.float32 if any(flags) else self.dtype

    def layer(self, layer: Any, index: int) -> Layer:
        self.kind(layer, "DecoderLayer", "Block")
        blocks = tuple(self.block(layer, names, index) for names in self.family.blocks)
        branches = [branch for block in blocks for branch in block.branches]
        attention = next((b for b in branches if isinstance(b, Attention)), None)
        return Layer(blocks, attention, next((b for b in branches if isinstance(b, Mixer)), None))

    def block(self, layer: Any, names: BlockNames, index: int) -> Block:
        children = torch_private.children_of(layer)
        present = [name for name in names.branches if children.get(name) is not None]
        branches = [
            branch
            for name in present or names.branches
            for branch in self.branches(self.child(layer, name), index)
        ]
        if self.family.has_mup:
            branches = [self.with_mup(layer, branch) for branch in branches]
        norm, post_norm = (
            self.norm(self.child(layer, name)) if name else None
            for name in (names.norm, names.post_norm)
        )
        scale = self.attribute(layer, "residual_multiplier") if self.family.has_multipliers else 1
        return Block(norm, tuple(branches), post_norm, float(scale))

    def branches(self, module: Any, index: int) -> tuple[Branch, ...]:
        kind = self.kind(module, "Attention", "Mixer", "MambaLayer", "MLP", "MoeBlock", "MoE")
        if kind in ("MLP", "MoeBlock", "MoE"):
            return self.moe(module) if hasattr(module, "experts") else (self.mlp(module),)
        if self.attribute(module, "layer_idx") != index:
            raise self.refusal(module, "uses the cache of another layer")
        return (self.attention(module, index) if kind == "Attention" else self.mixer(module),)

    def with_mup(self, layer: Any, branch: Branch) -> Branch:
        """Falcon-H1's multipliers."""

        def number(module: Any, name: str) -> float:
            return float(self.attribute(module, f"{name}_multiplier"))

        if isinstance(branch, Attention):
            q, k, v = branch.qkv
            return replace(
                branch,
                input_multiplier=number(layer, "attention_in"),
                qkv=(q, replace(k, multiplier=number(layer.self_attn, "key")), v),
                output=replace(branch.output, multiplier=number(layer, "attn_out")),
            )
        if isinstance(branch, Mixer):
            return replace(
                branch,
                input_multiplier=number(layer.mamba, "ssm_in"),
                multipliers=self.floats(layer.mamba, "mup_vector"),
                output=replace(branch.output, multiplier=number(layer, "ssm_out")),
            )
        assert isinstance(branch, Mlp)
        gate, up = branch.first
        return replace(
            branch,
            first=(replace(gate, multiplier=number(layer.feed_forward, "gate")), up),
            down=replace(branch.down, multiplier=number(layer.feed_forward, "down")),
        )

    # ---- The parts of all branches ----

    def floats(self, module: Any, name: str) -> torch.Tensor:
        """A tensor that must have the dtype of the activations."""
        tensor = self.tensor(module, name)
        if tensor.dtype != self.dtype:
            raise self.refusal(module, f"is {tensor.dtype}, and the embeddings are {self.dtype}")
        return tensor

    def projection(self, owner: Any, name: str) -> Projection:
        module = self.child(owner, name)
        kind = self.kind(module, nn.Linear, Conv1D, QuantLinear)
        bias = self.optional_tensor(module, "bias")
        if kind is QuantLinear:
            packed, scale = (self.tensor(module, name) for name in ("_packed", "weight_scale"))
            return Projection(module.in_features, module.out_features, packed, bias, scale[:, 0])
        weight = self.floats(module, "weight")
        weight = weight.detach().T if kind is Conv1D else weight
        return Projection(weight.shape[1], weight.shape[0], weight, bias)

    def norm(self, module: Any) -> Norm:
        if self.kind(module, "RMSNorm", nn.LayerNorm) is nn.LayerNorm:
            weight, bias = self.tensor(module, "weight"), self.optional_tensor(module, "bias")
            return Norm(weight, self.attribute(module, "eps"), is_centred=True, bias=bias)
        weight, offset = self.tensor(module, "weight"), self.family.norm_offset
        if weight.dtype != self.dtype:  # some norms then promote the activations
            row = torch.ones_like(weight, dtype=self.dtype)
            if original_of(module).forward(module, row).dtype != self.dtype:
                self.floats(module, "weight")
        return Norm(weight, self.attribute(module, "eps" if offset else "variance_epsilon"), offset)

    # ---- Tokens and positions ----

    def embedding(self) -> Embedding:
        model, family = self.model, self.family
        weight, row_scale = self.table(self.child(model, family.embedding))
        positions = None
        if family.learned_positions:
            positions, _ = self.table(module := self.child(model, family.learned_positions))
            if positions.dtype != weight.dtype:
                raise self.refusal(module, "has another dtype than the embeddings")
        if family.has_mup:
            row_scale = float(self.attribute(model, "embedding_multiplier"))
        scale = self.attribute(model, "embedding_multiplier") if family.has_multipliers else 1
        return Embedding(weight, row_scale, float(scale), positions)

    def table(self, module: Any) -> tuple[torch.Tensor, float]:
        is_scaled = self.kind(module, nn.Embedding, "ScaledWordEmbedding") is not nn.Embedding
        if self.attribute(module, "max_norm") is not None:
            raise self.refusal(module, "has a `max_norm`")
        weight = self.tensor(module, "weight")
        scale = self.tensor(module, "embed_scale").to(weight.dtype) if is_scaled else 1
        return weight, float(scale)

    def rotary_module(self) -> Any:
        name = self.family.rotary
        if name is None or getattr(self.model, name, None) is None:
            return None
        self.kind(module := self.child(self.model, name), "RotaryEmbedding")
        return module

    def rotary(self, attention: Any, index: int) -> int | None:
        family = self.family
        if (module := self.rotary_module()) is None:
            return None
        if family.has_rope_switch and not self.attribute(attention, "use_rope"):
            return None
        layer_type = self.option("layer_types")[index] if family.has_rotary_by_type else None
        if layer_type not in self.rotaries:
            self.rotaries[layer_type] = self.new_rotary(module, layer_type)
        return list(self.rotaries).index(layer_type)

    def new_rotary(self, module: Any, layer_type: str | None) -> Rotary:
        rope_types = self.attribute(module, "rope_type")
        rope_type = rope_types.get(layer_type) if layer_type else rope_types
        prefix = f"{layer_type}_" if layer_type else ""
        if rope_type in _DYNAMIC_ROPE_TYPES:
            return Rotary(module, layer_type, getattr(module, f"{prefix}inv_freq"), is_dynamic=True)
        if rope_type not in _FIXED_ROPE_TYPES:
            raise self.refusal(module, f"has the rope type {rope_type!r}")
        self.attribute(module, f"{prefix}attention_scaling")
        frequencies = self.tensor(module, f"{prefix}inv_freq")
        return Rotary(module, layer_type, frequencies, is_dynamic=False)

    # ---- Attention ----

    def attention(self, module: Any, index: int) -> Attention:
        family = self.family
        if not self.attribute(module, "is_causal"):
            raise self.refusal(module, "is not causal")
        qkv = tuple(self.projection(module, name) for name in family.qkv)
        output = self.projection(module, family.attention_output)
        width = self.attribute(module, "head_dim")
        heads = output.inputs // width
        groups = (sum(projection.outputs for projection in qkv) // width - heads) // 2
        scale = self.attribute(module, "scaling")
        softcap = self.attribute(module, "attn_logit_softcapping") if family.has_softcap else None
        if not scale or (softcap is not None and softcap <= 0):  # the op reads 0 as its default
            raise self.refusal(module, f"has the scale {scale} and the softcap {softcap}")
        qk_norms = None
        if family.has_qk_norms:
            q_norm, k_norm = (self.norm(self.child(module, name)) for name in ("q_norm", "k_norm"))
            qk_norms = q_norm, k_norm
        return Attention(
            qkv=qkv,
            output=output,
            heads=heads,
            groups=groups,
            key_width=width,
            value_width=width,
            scale=float(scale),
            window=self.window(index),
            softcap=softcap,
            sinks=self.tensor(module, "sinks") if family.has_sinks else None,
            qk_norms=qk_norms,
            rotary=self.rotary(module, index),
        )

    def window(self, index: int) -> int | None:
        """From the config, as the masks have it."""
        if self.family.windows == "none":
            return None
        window: int | None = self.option("sliding_window")
        if self.family.windows == "typed":
            layer_type = self.option("layer_types")[index]
            if layer_type == "full_attention":
                return None
            if layer_type != "sliding_attention" or window is None:
                raise UnrecognisedError(f"its layer {index} is a {layer_type} without a window")
        if window is not None and window < 1:
            raise UnrecognisedError(f"its config has sliding_window={window}")
        return window

    # ---- Mamba-2 ----

    def mixer(self, module: Any) -> Mixer:
        if (activation := self.attribute(module, "activation")) not in ("silu", "swish"):
            raise self.refusal(module, f"has the activation {activation!r}")
        self.kind(self.child(module, "act"), *_ACTIVATIONS)
        self.kind(conv := self.child(module, "conv1d"), nn.Conv1d)
        taps = self.floats(conv, "weight").detach()[:, 0]
        if taps.shape[1] > _MAX_TAPS:
            raise self.refusal(conv, f"has over {_MAX_TAPS} taps")
        heads, P, N, groups = (
            self.attribute(module, name)
            for name in ("num_heads", "head_dim", "ssm_state_size", "n_groups")
        )
        low, high = self.attribute(module, "time_step_limit")
        first_head = sum(map(len, self.log_rates))
        self.log_rates.append(self.tensor(module, "A_log"))
        return Mixer(
            input=self.projection(module, "in_proj"),
            output=self.projection(module, "out_proj"),
            conv_shape=(taps.shape[0], taps.shape[1]),
            ssm_shape=(heads, P, N),
            groups=groups,
            conv_weight=taps,
            conv_bias=self.optional_tensor(conv, "bias"),
            first_head=first_head,
            D=self.tensor(module, "D"),
            dt_bias=self.tensor(module, "dt_bias"),
            dt_limit=(float(low), float(high)),
            norm=self.gated_norm(module),
        )

    def gated_norm(self, mixer: Any) -> GatedNorm | None:
        is_falcon = self.family.has_mup
        if is_falcon and not self.attribute(mixer, "mamba_rms_norm"):
            return None
        self.kind(module := self.child(mixer, "norm"), "RMSNormGated")
        weight, eps = self.tensor(module, "weight"), self.attribute(module, "variance_epsilon")
        if not is_falcon:
            return GatedNorm(weight, eps, self.attribute(module, "group_size"), False)
        group_size = len(weight) // self.attribute(module, "n_groups")
        return GatedNorm(weight, eps, group_size, bool(self.attribute(module, "norm_before_gate")))

    # ---- Feed-forward layers ----

    def mlp(self, module: Any) -> Mlp:
        *first, down = (self.projection(module, name) for name in self.family.mlp)
        activation = self.kind(self.child(module, self.family.mlp_activation), *_ACTIVATIONS)
        return Mlp(tuple(first), down, _ACTIVATIONS[activation])

    def moe(self, module: Any) -> tuple[Branch, ...]:
        """The routed experts, and the shared one if there is any."""
        family, latent = self.family, None
        router, routing = self.router(self.child(module, family.router))
        if family.has_sigmoid_router and type(module.fc1_latent_proj) is not nn.Identity:
            into, back = (self.projection(module, f"fc{n}_latent_proj") for n in (1, 2))
            latent = into, back
        width = latent[0].outputs if latent else router.inputs
        weights, options = self.experts(self.child(module, "experts"), width)
        routed = Moe(router, routing, weights, options, family.has_sigmoid_router, latent)
        if family.shared_expert is None:
            return (routed,)
        self.kind(shared := self.child(module, family.shared_expert), "MLP")
        has_gate = family.has_shared_expert_gate
        gate = self.projection(module, "shared_expert_gate") if has_gate else None
        return routed, replace(self.mlp(shared), output_gate=gate)

    def router(self, module: Any) -> tuple[Projection, dict[str, Any]]:
        family = self.family
        self.kind(module, "TopKRouter", "TopkRouter")
        weight = (self.tensor if family.has_sigmoid_router else self.floats)(module, "weight")
        routing = {"top_k": self.attribute(module, "top_k"), "normalize": True}
        if family.has_norm_topk_prob:
            routing["normalize"] = bool(self.attribute(module, "norm_topk_prob"))
        if family.has_sigmoid_router:
            routing |= {
                "scoring": "sigmoid",
                "bias": self.tensor(module, "e_score_correction_bias"),
                "scale": self.attribute(module, "routed_scaling_factor"),
                "num_groups": self.attribute(module, "num_group"),
                "top_groups": self.attribute(module, "topk_group"),
                "group_top_k": 2,
            }
        bias = self.optional_tensor(module, "bias")
        return Projection(weight.shape[1], weight.shape[0], weight, bias), routing

    def experts(self, module: Any, width: int) -> tuple[tuple[torch.Tensor, ...], dict[str, Any]]:
        self.kind(module, "Experts")
        if hasattr(module, "act_fn"):
            self.kind(self.child(module, "act_fn"), *_ACTIVATIONS)
        is_swapped = isinstance(module, Replacement)
        settings = module._opwright if is_swapped else _experts.Experts.recognise(module)
        if not settings["activation"]:
            raise self.refusal(module, "has an activation of its own")
        names = _experts.weight_names(module)
        first_bias, second_bias = (self.optional_tensor(module, f"{name}_bias") for name in names)
        options = {"gate_up_bias": first_bias, "down_bias": second_bias, **settings["activation"]}
        if not isinstance(module, _experts.QuantExperts):
            matrices = (self.floats(module, name).detach() for name in names)
            return tuple(_experts.as_out_by_in(module, matrix) for matrix in matrices), options
        for name in names:
            self.tensor(module, name)
            self.tensor(module, f"{name}_scale")
        options["block_size"] = block_size_for(width)
        return tuple(_experts.codes_and_scales(module)), options
