"""A decoder's base model on programs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from opwright.hf.programs._agreement import check_agreement
from opwright.hf.programs._call import Signature
from opwright.hf.programs._decoder import Decoder
from opwright.hf.programs._model import BaseModel
from opwright.hf.programs._read import family_of, read_decoder
from opwright.hf.programs._runner import Runner


class _Path(NamedTuple):
    signature: Signature
    runner: Runner
    output_class: Any
    max_length: int | None

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self.signature.read(args, kwargs)
        if call is None or (hidden := self.runner.run(call)) is None:
            return None
        cache = {self.signature.cache_name: call.cache}
        output = self.output_class(last_hidden_state=hidden, **cache)
        return output.to_tuple() if self.signature.wants_tuple(kwargs) else output


class DecoderModel(BaseModel, kind="base_model"):
    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return family_of(module) is not None

    def describe(self) -> str:
        reading = self._opwright.get("reading")
        if reading is None or isinstance(reading.path, str) or not reading.path.max_length:
            return self.label
        return (
            f"programs, for sequences of up to {reading.path.max_length} tokens; in longer ones "
            "its indexer chooses among the keys, which takes the modules"
        )

    def _read_origin(self) -> Decoder:
        return read_decoder(self)

    def _try(self, origin: Decoder) -> type:
        return check_agreement(self, origin, self._signature(origin).cache_name)

    def _new_path(self, origin: Decoder, output_class: type) -> _Path:
        return _Path(self._signature(origin), Runner(origin), output_class, origin.max_length)

    def _signature(self, decoder: Decoder) -> Signature:
        return Signature(self._original.forward, self.config, decoder)
