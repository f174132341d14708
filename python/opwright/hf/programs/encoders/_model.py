"""An encoder's base model on programs."""

from __future__ import annotations

from typing import Any

import torch

from opwright.hf.programs._model import BaseModel
from opwright.hf.programs.encoders._agreement import check_agreement
from opwright.hf.programs.encoders._call import Signature
from opwright.hf.programs.encoders._encoder import Encoder
from opwright.hf.programs.encoders._read import family_of, read_encoder
from opwright.hf.programs.encoders._runner import Runner


class _Path:
    def __init__(self, model: EncoderModel, encoder: Encoder, output_class: type) -> None:
        family = family_of(model)
        self._signature = Signature(model._original.forward, encoder)
        self._runner, self._pooler = Runner(encoder), encoder.pooler
        self._output_class, self._return_dict = output_class, model.config.return_dict
        self._is_pair = self._pooler is not None or bool(family and family.has_pooler_in_tuples)
        self._skips_padding = model.skips_padding

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = self._signature.bind(args, kwargs)
        if given is None or (call := self._signature.read(given)) is None:
            return None
        return_dict = given.get("return_dict", self._return_dict)
        if return_dict is None and self._return_dict is True:
            return_dict = True
        if not isinstance(return_dict, bool):  # models differ in what they make of it
            return None
        hidden = self._runner.run(call, self._skips_padding)
        pooled = None if self._pooler is None else self._pooler(hidden)
        if not return_dict:
            return (hidden, pooled) if self._is_pair else (hidden,)
        pooling = {} if pooled is None else {"pooler_output": pooled}
        return self._output_class(last_hidden_state=hidden, **pooling)


class EncoderModel(BaseModel, kind="encoder_model"):
    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return family_of(module) is not None

    @property
    def skips_padding(self) -> bool:
        return bool(self._opwright.get("skips_padding"))

    def describe(self) -> str:
        return self.label + "; there padding gets zeros" * self.skips_padding

    def _read_origin(self) -> Encoder:
        return read_encoder(self)

    def _try(self, origin: Encoder) -> type:
        return check_agreement(self, origin)

    def _new_path(self, origin: Encoder, output_class: type) -> _Path:
        return _Path(self, origin, output_class)
