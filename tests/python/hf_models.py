"""Tiny transformers models with seeded weights."""

import copy

import torch
import transformers

_COMMON = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_HYBRID = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 12}
_HYBRID |= {"mamba_chunk_size": 8}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LOCAL = {"num_experts_per_tok": 2, "num_local_experts": 4}

MAMBA = {
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 12, "chunk_size": 8},
    "bamba": _HYBRID | {"attn_layer_indices": [1]},
    "falcon_h1": _HYBRID | {"mamba_d_ssm": 64, "head_dim": 8, "mamba_rms_norm": True},
    "granitemoehybrid": _HYBRID
    | _LOCAL
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": 3, "head_dim": 8}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 12}
    | {"chunk_size": 8, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16}
    | {"time_step_min": 0.05},
    "zamba2": {"layers_block_type": ["mamba", "hybrid", "hybrid"], "num_hidden_layers": 3}
    | {"n_mamba_heads": 8, "mamba_ngroups": 2, "mamba_d_state": 12, "chunk_size": 8}
    | {"num_key_value_heads": 4, "adapter_rank": 4, "time_step_min": 0.05},
}
MOE = {
    "mixtral": _LOCAL,
    "qwen3_moe": _ROUTED | {"num_experts": 4, "head_dim": 8},
    "granitemoe": _LOCAL,
    "gpt_oss": _LOCAL | {"head_dim": 8, "sliding_window": 8},
}
COMPRESSOR = {
    "deepseek_v4": _ROUTED
    | {"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 16, "q_lora_rank": 16}
    | {"partial_rotary_factor": 0.5, "o_groups": 2, "o_lora_rank": 8, "sliding_window": 4}
    | {"n_routed_experts": 4, "mlp_layer_types": ["moe"] * 3}
    | {"index_n_heads": 8, "index_head_dim": 8, "index_topk": 3}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6}}
    | {
        "layer_types": [
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "sliding_attention",
        ]
    },
}
DENSE = {"llama": {"tie_word_embeddings": True}, "gpt2": {}, "qwen2": {}, "falcon": {}}
_ALL = MAMBA | MOE | COMPRESSOR | DENSE | {"gemma": {"head_dim": 8}}


def tiny(kind, **changes):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(
        kind, **copy.deepcopy(_COMMON | _ALL[kind] | changes)
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter) * (0.5 if "position_bias" in name else 0.08))
    return model


def tokens(rows=2, length=21):
    return torch.randint(2, 96, (rows, length), generator=torch.Generator().manual_seed(length))


def logits(model, ids=None, **options):
    with torch.no_grad():
        return model(tokens() if ids is None else ids, **options).logits


def relative_error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()
