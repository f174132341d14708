"""Tiny models of each family that has a step, and of each option that changes its arithmetic."""

import copy

import torch
import transformers

from hf_models import _COMMON, _LOCAL, _ROUTED, MAMBA

WINDOW = 5
_TYPED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN_WINDOW = _TYPED | {"use_sliding_window": True}
_GEMMA = _TYPED | {"head_dim": 12, "query_pre_attn_scalar": 5, "attn_logit_softcapping": 1.5}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
_BIASES = {"attention_bias": True, "mlp_bias": True}
_EXPERTS = _ROUTED | {"num_experts": 4}


def _rope(rope_type, theta=100.0, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": theta, **parameters}}


# Their frequencies change at position 10.
_DYNAMIC = _rope("dynamic", factor=4.0) | {"max_position_embeddings": 10}
_LONGROPE = _rope("longrope", short_factor=[1.0, 1.5], long_factor=[3.0, 5.0])
_LONGROPE["rope_parameters"] |= {"partial_rotary_factor": 0.5}
_LONGROPE |= {"original_max_position_embeddings": 10, "max_position_embeddings": 40}
_MSCALES = {"max_position_embeddings": 40} | _rope(
    "longrope",
    short_factor=[1.0] * 4,
    long_factor=[3.0] * 4,
    short_mscale=1.1,
    long_mscale=1.4,
    original_max_position_embeddings=10,
)
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 16}
_YARN = _rope("yarn", **_SCALED) | {"max_position_embeddings": 64}

# A name is the model type, and after a dash what is special.
DECODERS = {
    "llama": {},
    "llama-biases": _BIASES | {"head_dim": 12, "hidden_act": "gelu", "rms_norm_eps": 0.1},
    "llama-llama3": _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_SCALED),
    "llama-dynamic": _DYNAMIC | {"hidden_act": "relu2"},
    "mistral": {"sliding_window": WINDOW, "num_key_value_heads": 1},
    "qwen2": _QWEN_WINDOW | _YARN,
    "qwen3": _QWEN_WINDOW | {"head_dim": 12},
    "smollm3": _QWEN_WINDOW | {"no_rope_layers": [1, 0]},
    "granite": _GRANITE | _BIASES,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA  # which holds a softcap, and does not use it
    | {
        "rope_parameters": {
            "sliding_attention": _rope("default")["rope_parameters"],
            "full_attention": _rope("linear", 30.0, factor=2.0)["rope_parameters"],
        }
    },
    "phi3": {"sliding_window": WINDOW},
    "phi3-longrope": _LONGROPE,
    "olmo2": {},
    "gpt2": {},
    "gpt2-scales": {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
    | {"reorder_and_upcast_attn": True, "activation_function": "relu", "n_inner": 40},
    "mixtral": _LOCAL | {"sliding_window": WINDOW},
    "phimoe": _LOCAL
    | {"sliding_window": WINDOW, "router_jitter_noise": 0.3, "attention_bias": True},
    "phimoe-longrope": _LOCAL | _MSCALES,
    "qwen3_moe": _EXPERTS
    | {"mlp_only_layers": [0], "norm_topk_prob": True}
    | {"use_sliding_window": True, "sliding_window": WINDOW},
    "qwen2_moe": _EXPERTS | _QWEN_WINDOW | {"shared_expert_intermediate_size": 20},
    "olmoe": _EXPERTS,
    "flex_olmo": _EXPERTS,
    "granitemoe": _GRANITE | _LOCAL,
    "granitemoeshared": _GRANITE | _LOCAL | {"shared_intermediate_size": 20},
    "gpt_oss": _LOCAL | _TYPED | _YARN | {"head_dim": 8, "swiglu_limit": 1.0},
}

_LIMITS = {"time_step_limit": (0.05, 0.9)}
_MUP = {"embedding_multiplier": 2.0, "key_multiplier": 0.6, "mlp_multipliers": [0.7, 1.3]}
_MUP |= {"attention_in_multiplier": 0.8, "attention_out_multiplier": 1.4, "ssm_in_multiplier": 1.2}
_MUP |= {"ssm_out_multiplier": 0.5, "ssm_multipliers": [0.6, 0.7, 0.8, 0.9, 1.1]}
MIXERS = {
    "mamba2": MAMBA["mamba2"] | _LIMITS | {"use_bias": True},
    "bamba": MAMBA["bamba"] | {"mamba_conv_bias": False},
    "falcon_h1": MAMBA["falcon_h1"] | _MUP | {"mamba_norm_before_gate": True},
    "falcon_h1-gate_first": MAMBA["falcon_h1"] | {"mamba_norm_before_gate": False},
    "falcon_h1-no_norm": MAMBA["falcon_h1"] | {"mamba_rms_norm": False},
    "granitemoehybrid": MAMBA["granitemoehybrid"] | _GRANITE,
    "granitemoehybrid-dense": MAMBA["granitemoehybrid"]
    | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "nemotron_h": MAMBA["nemotron_h"],
    "nemotron_h-latent": MAMBA["nemotron_h"]
    | {"layers_block_type": ["attention", "moe", "mlp", "mamba"], "num_hidden_layers": 4}
    | {"moe_latent_size": 16, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
    | {"routed_scaling_factor": 2.5, "mlp_bias": True},
    "zamba2": MAMBA["zamba2"],
    "zamba2-adapters": MAMBA["zamba2"]
    | {"layers_block_type": ["hybrid", "mamba", "hybrid"], "num_mem_blocks": 2}
    | {"use_shared_attention_adapter": True, "use_mem_rope": True},
}

_DELTA = {"num_hidden_layers": 3, "head_dim": 12, "rms_norm_eps": 0.01, "attention_bias": True}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
_DELTA |= {"linear_key_head_dim": 12, "linear_value_head_dim": 8}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 20}
_AXES = _DELTA | _rope("default", partial_rotary_factor=0.5, mrope_section=[1, 1, 1])
_QWEN4 = _AXES | {"hc_count": 3, "hc_lowrank": 10, "indexer_n_heads": 2, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_head_dim": 10, "indexer_compress_ratio": 3, "indexer_budget": 90}
SEPARATOR, IMAGE = 7, 1
_NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 48, "ple_conv_kernel_size": 3, "ngram_size": 4}
_NGRAMS |= {"heads_per_ngram": 2, "ngram_vocab_size_base": 20, "eos_token_id": [SEPARATOR, 3]}
QWEN3 = {
    "qwen3_next": _DELTA
    | _SHARED
    | {"mlp_only_layers": [0], "norm_topk_prob": False, "max_position_embeddings": 64}
    | _rope("yarn", partial_rotary_factor=0.5, **_SCALED),
    "qwen3_5_text": _AXES,
    "qwen3_5_text-gelu": _AXES
    | {"hidden_act": "gelu", "linear_num_value_heads": 2, "max_position_embeddings": 10}
    | {"layer_types": ["full_attention", "linear_attention", "full_attention"]}
    | _rope("dynamic", factor=4.0, partial_rotary_factor=0.5, mrope_section=[1, 1, 1]),
    "qwen3_5_moe_text": _AXES | _SHARED,
}
QWEN4 = {
    "qwen4_text": _QWEN4 | {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": _QWEN4 | _SHARED | _NGRAMS | {"norm_topk_prob": False},
    "qwen4_exp_text": _QWEN4
    | _SHARED
    | {"indexer_compress_ratio": 1, "hc_count": 2}
    | {"layer_types": ["full_attention", "linear_attention", "full_attention"]},
}
_ALL = DECODERS | MIXERS | QWEN3 | QWEN4
HAS_MIXER_STEPS = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
NAMES = [*_ALL] if HAS_MIXER_STEPS else [n for n in DECODERS if "phimoe" not in n]


def decoder_model(name, **changes):
    """Each product keeps the size of its input, so that every part shows in the result."""
    settings = copy.deepcopy(_COMMON | _ALL[name] | changes)
    config = transformers.AutoConfig.for_model(name.partition("-")[0], **settings)
    return _seeded(transformers.AutoModelForCausalLM, config)


def wrapped_model(name, **changes):
    """A decoder of Qwen within its model for images."""
    vision = {"hidden_size": 16, "intermediate_size": 24, "depth": 1, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
    text = copy.deepcopy(_COMMON | _ALL[name] | changes)
    config = transformers.AutoConfig.for_model(
        name.removesuffix("_text"), text_config=text, vision_config=vision, image_token_id=IMAGE
    )
    return _seeded(transformers.AutoModelForImageTextToText, config)


def _seeded(auto_class, config):
    torch.manual_seed(1)
    model = auto_class.from_config(config, attn_implementation="eager")
    model.generation_config.eos_token_id = None
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter) * (0.18 if parameter.ndim > 1 else 0.3))
            if key.endswith("linear_attn.A_log"):  # a fresh state forgets all at each token
                parameter.uniform_(-4, 0)
        for key, buffer in model.named_buffers():
            if key.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.2)
    return model.eval()
