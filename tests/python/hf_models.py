"""Tiny transformers models with seeded weights, and edits to their checkpoints."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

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
MAMBA1 = {
    "mamba": {"state_size": 6, "use_bias": True},
    "falcon_mamba": {"state_size": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 6, "num_experts": 4},
    "zamba": {"layers_block_type": ["mamba", "hybrid", "hybrid"], "num_hidden_layers": 3}
    | {"mamba_d_state": 6, "num_key_value_heads": 4},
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
FUSES_COMPRESSORS = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 26)
DENSE = {"llama": {"tie_word_embeddings": True}, "gpt2": {}, "qwen2": {}, "falcon": {}}

# ---- Families that differ in how their checkpoints are laid out ----

_LLAMA4 = _LOCAL | {"head_dim": 8, "intermediate_size_mlp": 40, "interleave_moe_layer_step": 2}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_TWO_STACKS = {"d_model": 32, "decoder_start_token_id": 1, "eos_token_id": 2} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}

DECODERS = {"gemma": {"head_dim": 8}, "gpt_neox": {}, "llama4_text": _LLAMA4}
MULTIMODAL = {
    "llava": {
        "text_config": _COMMON | {"model_type": "llama"},
        "vision_config": _VISION | {"model_type": "clip_vision_model"},
    },
    "gemma3": {"text_config": _COMMON | {"head_dim": 8}, "vision_config": _VISION}
    | {"mm_tokens_per_image": 4},
    "llama4": {
        "text_config": _COMMON | _LLAMA4,
        "vision_config": _VISION
        | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "qwen3_vl_moe": {
        "text_config": _COMMON | MOE["qwen3_moe"] | {"rope_parameters": _MROPE},
        "vision_config": {"hidden_size": 16, "intermediate_size": 24, "depth": 1, "num_heads": 2}
        | {"patch_size": 4, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
        | {"num_position_embeddings": 16},
    },
}
ENCODERS = {"bert": {}, "nomic_bert": {"head_dim": 8}}  # the second stores q, k and v as one
ENCODER_DECODERS = {
    "t5": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 1},
    "bart": _TWO_STACKS,
}
SPEECH = {"whisper": _TWO_STACKS | {"num_mel_bins": 8, "max_source_positions": 6}}

LATENT = {
    "deepseek_v3": _ROUTED
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
}

_CLASSES = [
    (transformers.AutoModelForCausalLM, DENSE | DECODERS | MAMBA | MOE | COMPRESSOR | LATENT),
    (transformers.AutoModelForCausalLM, MAMBA1),
    (transformers.AutoModelForImageTextToText, MULTIMODAL),
    (transformers.AutoModelForMaskedLM, ENCODERS),
    (transformers.AutoModelForSeq2SeqLM, ENCODER_DECODERS),
    (transformers.AutoModelForSpeechSeq2Seq, SPEECH),
]
FAMILIES = {kind: (auto, own) for auto, kinds in _CLASSES for kind, own in kinds.items()}


def tiny(kind, **changes):
    torch.manual_seed(1)
    auto, own = FAMILIES[kind]
    settings = ({} if kind in MULTIMODAL else _COMMON) | own | changes
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
    model = auto.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter) * (0.5 if "position_bias" in name else 0.08))
    return model


def tokens(rows=2, length=21):
    return torch.randint(2, 96, (rows, length), generator=torch.Generator().manual_seed(length))


def logits(model, ids=None, **options):
    ids = tokens() if ids is None else ids
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = ids
    is_speech = model.config.model_type in SPEECH
    with torch.no_grad():
        return model(
            tokens(len(ids), 96).view(-1, 8, 12) / 48 if is_speech else ids, **options
        ).logits


def relative_error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def edit_tensors(path, change):
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})
