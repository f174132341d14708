"""How the decoders of transformers differ from Llama, where their modules do not show it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple


class BlockNames(NamedTuple):
    """The children of a layer that make up a `Block`. Of the branches, some may be absent."""

    norm: str | None
    branches: tuple[str, ...]
    post_norm: str | None = None
    gated_residual: str | None = None


_ATTENTION = BlockNames("input_layernorm", ("self_attn",))


@dataclass(frozen=True)
class Family:
    embedding: str = "embed_tokens"
    learned_positions: str | None = None
    is_rotary: bool = True  # if it has a `rotary_emb`
    layers: str = "layers"
    final_norm: str = "norm"
    blocks: tuple[BlockNames, ...] = _ATTENTION, BlockNames("post_attention_layernorm", ("mlp",))

    # Which layers the config's `sliding_window` applies to: "typed" asks its `layer_types`.
    windows: Literal["none", "all", "typed"] = "none"
    qkv: tuple[str, ...] = "q_proj", "k_proj", "v_proj"
    attention_output: str = "o_proj"
    has_qk_norms: bool = False
    has_attention_gate: bool = False
    has_indexer: bool = False
    has_softcap: bool = False
    has_sinks: bool = False
    has_rope_switch: bool = False  # `use_rope`
    has_rotary_by_type: bool = False
    has_mscales: bool = False  # any rope but the default is scaled by the largest position
    has_position_axes: bool = False

    mlp: tuple[str, ...] = "gate_proj", "up_proj", "down_proj"
    mlp_activation: str = "act_fn"
    router: str = "gate"
    has_norm_topk_prob: bool = False  # without it, a token's weights always sum to 1
    shared_expert: str | None = None
    has_shared_expert_gate: bool = False
    has_sigmoid_router: bool = False  # DeepSeek-V3's: in float32, with groups and a bias
    has_sparsemixer: bool = False  # PhiMoE's router
    has_latent_experts: bool = False  # narrower than the model, if it has `fc1_latent_proj`

    delta_inputs: tuple[str, ...] = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"

    norm_offset: float = 0.0
    has_multipliers: bool = False  # `embedding_multiplier` and `residual_multiplier`
    has_mup: bool = False  # Falcon-H1's multipliers, around most products
    has_gated_norm_options: bool = False  # a mixer's norm may be absent, or come before the gate
    has_float32_residual: bool = False  # if a layer's `residual_in_fp32` says so
    positions_follow_cache: bool = True
    since: tuple[int, int] = 5, 17  # older versions of transformers have other code
    refused: tuple[str, ...] = ()  # options of the config that must be unset


_MISTRAL = Family(windows="all")
_QWEN2 = Family(windows="typed")
_GRANITE = Family(has_multipliers=True)
_GEMMA = Family(
    blocks=(
        BlockNames("input_layernorm", ("self_attn",), "post_attention_layernorm"),
        BlockNames("pre_feedforward_layernorm", ("mlp",), "post_feedforward_layernorm"),
    ),
    windows="typed",
    norm_offset=1.0,
    refused=("use_bidirectional_attention",),
)
_OLMO2 = Family(
    blocks=(
        BlockNames(None, ("self_attn",), "post_attention_layernorm"),
        BlockNames(None, ("mlp",), "post_feedforward_layernorm"),
    ),
    has_qk_norms=True,
)
_GRANITE_MOE = replace(
    _GRANITE,
    blocks=(_ATTENTION, BlockNames("post_attention_layernorm", ("block_sparse_moe",))),
    router="router",
)
_GRANITE_SHARED = replace(
    _GRANITE_MOE,
    blocks=(_ATTENTION, BlockNames("post_attention_layernorm", ("block_sparse_moe", "shared_mlp"))),
    mlp=("input_linear", "output_linear"),
    mlp_activation="activation",
)

_WITH_MIXERS = 5, 27
_MIXER_OR_ATTENTION = BlockNames("input_layernorm", ("mamba", "self_attn"))
_BAMBA = Family(
    final_norm="final_layernorm",
    blocks=(_MIXER_OR_ATTENTION, BlockNames("pre_ff_layernorm", ("feed_forward",))),
    since=_WITH_MIXERS,
)
_MAMBA = Family(
    embedding="embeddings",
    is_rotary=False,
    final_norm="norm_f",
    blocks=(BlockNames("norm", ("mixer",)),),
    since=_WITH_MIXERS,
)
_DELTA_OR_ATTENTION = "linear_attn", "self_attn"
_QWEN3_5 = Family(
    blocks=(BlockNames("input_layernorm", _DELTA_OR_ATTENTION), Family.blocks[1]),
    has_qk_norms=True,
    has_attention_gate=True,
    has_position_axes=True,
    shared_expert="shared_expert",
    has_shared_expert_gate=True,
    norm_offset=1.0,
    since=_WITH_MIXERS,
)
_QWEN4 = replace(
    _QWEN3_5,
    final_norm="hyper_connection_mixer",
    blocks=(
        BlockNames(None, _DELTA_OR_ATTENTION, gated_residual="attn_hyper_connection"),
        BlockNames(None, ("mlp",), gated_residual="mlp_hyper_connection"),
    ),
    has_indexer=True,
    has_norm_topk_prob=True,
)

# By the class of the base model.
FAMILIES = {
    "LlamaModel": Family(),
    "MistralModel": _MISTRAL,
    "Qwen2Model": _QWEN2,
    "Qwen3Model": replace(_QWEN2, has_qk_norms=True),
    "SmolLM3Model": replace(_QWEN2, has_rope_switch=True),
    "GraniteModel": _GRANITE,
    "Gemma2Model": replace(_GEMMA, has_softcap=True),
    "Gemma3TextModel": replace(_GEMMA, has_qk_norms=True, has_rotary_by_type=True),
    "Phi3Model": replace(
        _MISTRAL,
        qkv=("qkv_proj",),
        mlp=("gate_up_proj", "down_proj"),
        mlp_activation="activation_fn",
    ),
    "Olmo2Model": _OLMO2,
    "GPT2Model": Family(
        embedding="wte",
        learned_positions="wpe",
        is_rotary=False,
        layers="h",
        final_norm="ln_f",
        blocks=(BlockNames("ln_1", ("attn",)), BlockNames("ln_2", ("mlp",))),
        qkv=("c_attn",),
        attention_output="c_proj",
        mlp=("c_fc", "c_proj"),
        mlp_activation="act",
        refused=("add_cross_attention",),
    ),
    "MixtralModel": _MISTRAL,
    "PhimoeModel": replace(
        _MISTRAL, router="router", has_sparsemixer=True, has_mscales=True, since=(5, 27)
    ),
    "Qwen2MoeModel": replace(
        _QWEN2, has_norm_topk_prob=True, shared_expert="shared_expert", has_shared_expert_gate=True
    ),
    "Qwen3MoeModel": replace(_MISTRAL, has_qk_norms=True, has_norm_topk_prob=True),
    "OlmoeModel": Family(has_qk_norms=True, has_norm_topk_prob=True, refused=("clip_qkv",)),
    "FlexOlmoModel": replace(_OLMO2, has_norm_topk_prob=True),
    "GraniteMoeModel": _GRANITE_MOE,
    "GraniteMoeSharedModel": _GRANITE_SHARED,
    "GptOssModel": replace(_QWEN2, has_sinks=True, router="router"),
    "Mamba2Model": replace(_MAMBA, has_float32_residual=True),
    "BambaModel": replace(_BAMBA, positions_follow_cache=False),
    "FalconH1Model": replace(_BAMBA, has_mup=True, has_gated_norm_options=True),
    "GraniteMoeHybridModel": replace(
        _GRANITE_SHARED, blocks=(_MIXER_OR_ATTENTION, _GRANITE_SHARED.blocks[1]), since=_WITH_MIXERS
    ),
    "NemotronHModel": replace(
        _MAMBA,
        mlp=("up_proj", "down_proj"),
        has_norm_topk_prob=True,
        shared_expert="shared_experts",
        has_sigmoid_router=True,
        has_latent_experts=True,
    ),
    "Zamba2Model": replace(
        _BAMBA,
        blocks=(BlockNames("input_layernorm", ("mamba",)),),
        mlp=("gate_up_proj", "down_proj"),
    ),
    "Qwen3NextModel": replace(
        _QWEN3_5,
        has_position_axes=False,
        has_norm_topk_prob=True,
        delta_inputs=("in_proj_qkvz", "in_proj_ba"),
    ),
    "Qwen3_5TextModel": _QWEN3_5,
    "Qwen3_5MoeTextModel": _QWEN3_5,
    "Qwen4TextModel": _QWEN4,
    "Qwen4MoeTextModel": _QWEN4,
    "Qwen4ExpTextModel": _QWEN4,
}
