"""Tiny models of each type that runs the delta rule, with slow and fast decays."""

import copy

import pytest
import torch
import transformers

_TEXT = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_GDN = _TEXT | {"num_key_value_heads": 2, "head_dim": 16}
_GDN |= {"linear_num_key_heads": 2, "linear_key_head_dim": 12}
_GDN |= {"linear_num_value_heads": 4, "linear_value_head_dim": 8}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_QWEN = _GDN | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}}
_QWEN4 = _QWEN | {"hc_count": 2, "hc_lowrank": 16, "indexer_n_heads": 2, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_head_dim": 16, "indexer_budget": 128, "indexer_compress_ratio": 4}
# Each token takes all experts, so that no rounding flips a choice.
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_EXPERTS = _ROUTED | {"num_experts": 2, "shared_expert_intermediate_size": 16}
_KDA = _TEXT | _ROUTED | {"num_key_value_heads": 4, "mlp_layer_types": ["dense", "sparse"]}
_KDA |= {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
_KDA |= {"n_group": 1, "topk_group": 1}
_KDA_HEADS = {"linear_num_heads": 2, "linear_head_dim": 16}
_GLM = {"n_routed_experts": 2, "q_lora_rank": 16, "qk_rope_head_dim": 0, "hc_mult": 2}
_GLM |= {"index_topk": 128, "index_head_dim": 8, "index_n_heads": 2, "index_kpool": 4}

TEXT = {
    "qwen3_next": _GDN | _EXPERTS,
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN | _EXPERTS,
    "lara_mini": _GDN | _EXPERTS,
    "olmo_hybrid": _GDN | {"head_dim": 8},
    "qwen4_exp_text": _QWEN4 | _EXPERTS | {"output_gate_type": "sigmoid"},
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4 | _EXPERTS | {"output_gate_type": "sigmoid"},
    "kimi_linear": _KDA | _KDA_HEADS | {"num_local_experts": 2},
    "bailing_hybrid": _KDA | {"num_local_experts": 2, "head_dim": 8, "num_mtp_layers": 0},
}

IMAGE_TOKEN = 95
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
_VISION |= {"patch_size": 2, "out_hidden_size": 32}
_QWEN_VISION = {"vision_config": _VISION | {"num_position_embeddings": 16}}
MULTIMODAL = {
    kind: _QWEN_VISION | {"text_config": TEXT[f"{kind}_text"], "image_token_id": IMAGE_TOKEN}
    for kind in ("qwen3_5", "qwen3_5_moe", "qwen4_exp", "qwen4", "qwen4_moe")
}
MULTIMODAL["glm5_next"] = {
    "text_config": _KDA | _KDA_HEADS | _GLM,
    "vision_config": _VISION | {"projection_intermediate_size": 24},
    "image_token_id": IMAGE_TOKEN,
}


def tiny(kind, **changes):
    """Skips the test if this version of transformers lacks the type."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    torch.manual_seed(1)
    settings = copy.deepcopy((TEXT | MULTIMODAL)[kind] | changes)
    config = transformers.AutoConfig.for_model(kind, **settings)
    auto = "AutoModelForCausalLM" if kind in TEXT else "AutoModelForImageTextToText"
    model = getattr(transformers, auto).from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-3, 1, parameter.numel()).view_as(parameter))
            elif name.endswith("dt_bias"):
                parameter.normal_(-2, 1)
            else:
                parameter.add_(torch.randn_like(parameter) * (0.4 if "conv1d" in name else 0.1))
    return model
