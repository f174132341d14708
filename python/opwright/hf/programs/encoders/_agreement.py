"""Whether `step` computes what an encoder's own `forward` does, tried on a short padded batch."""

from __future__ import annotations

from typing import Any

import torch

from opwright.hf.layers._swap import UnrecognisedError, original_of
from opwright.hf.programs._agreement import attempt, check_error, error_of
from opwright.hf.programs.encoders._call import Signature
from opwright.hf.programs.encoders._encoder import Encoder
from opwright.hf.programs.encoders._runner import Runner

_LENGTHS = 4, 3  # with the padding, few enough for a CPU with AMX


def check_agreement(model: Any, encoder: Encoder) -> type:
    """Gives the class of the model's output, or an `UnrecognisedError`."""
    forward, tables = original_of(model).forward, encoder.embeddings
    source = torch.Generator().manual_seed(0)
    mask = torch.arange(max(_LENGTHS), device="cpu") < torch.tensor(_LENGTHS, device="cpu")[:, None]
    given = {"attention_mask": mask.long()}
    for name, table in ("input_ids", tables.words), ("token_type_ids", tables.types):
        if table is not None:
            given[name] = torch.randint(len(table), mask.shape, generator=source, device="cpu")
    given["input_ids"][~mask] = tables.padding_id or 0

    output = attempt("its `forward`", forward, model, **given, return_dict=True)
    if list(output) != ["last_hidden_state", *["pooler_output"] * (encoder.pooler is not None)]:
        raise UnrecognisedError(f"its `forward` returns {', '.join(output)}")
    call = Signature(forward, encoder).read(given)
    hidden = attempt("our step", Runner(encoder).run, call, skips_padding=False)
    error = error_of(hidden, output.last_hidden_state, torch.ones_like(mask))
    check_error(error, "the last hidden states", encoder.dtype, encoder.is_quantized)
    return type(output)
