"""Where the encoders of transformers keep their parts, and how they differ from BERT."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    """Names with dots lead down from the base model or from a layer."""

    stack: str = "encoder"
    self_attention: str = "attention.self"
    qkv: tuple[str, str, str] = "query", "key", "value"  # within `self_attention`
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    activation: str = "intermediate.intermediate_act_fn"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"

    has_token_types: bool = True
    counts_positions: bool = False  # from the padding id on, over the other tokens alone
    has_relative_bias: bool = False
    has_pooler_in_tuples: bool = False  # None, if there is no pooler
    refused: tuple[str, ...] = "is_decoder", "is_causal"  # options of the config that must be unset


_BERT = Family()
_ROBERTA = Family(counts_positions=True)

FAMILIES = {
    "BertModel": _BERT,
    "ElectraModel": _BERT,
    "ErnieModel": replace(_BERT, refused=(*_BERT.refused, "use_task_id")),
    "RobertaModel": _ROBERTA,
    "XLMRobertaModel": _ROBERTA,
    "CamembertModel": _ROBERTA,
    "Data2VecTextModel": _ROBERTA,
    "DistilBertModel": Family(
        stack="transformer",
        self_attention="attention",
        qkv=("q_lin", "k_lin", "v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        activation="ffn.activation",
        down="ffn.lin2",
        output_norm="output_layer_norm",
        has_token_types=False,
    ),
    "MPNetModel": Family(
        self_attention="attention.attn",
        qkv=("q", "k", "v"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        has_token_types=False,
        counts_positions=True,
        has_relative_bias=True,
        has_pooler_in_tuples=True,
    ),
}
