"""One pretrained model, in each form that is compared."""

from __future__ import annotations

import contextlib
import functools
import shutil
import time
import zlib
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import Tensor

from bench import texts
from bench.cache import CACHE, kept
from bench.llama_cpp import install
from bench.llama_cpp.peer import Context, started
from bench.onnx_genai import install as onnx
from bench.onnx_genai.peer import Model
from bench.processes import Peer, apart
from bench.selection import MODELS, OfModels
from opwright import hf

# By our scheme.
PEER_FORMS = {"w8a8": ("Q8_0",), "w4a8": ("Q4_0", "Q4_K_M"), "float": ("bf16",)}
_ONNX_FORMS = {"w8a8": (onnx.INT8,), "w4a8": (onnx.INT4, onnx.K_QUANT)}

# Rows of the others are no multiples of 256, so their Q4_K_M is mostly 5 and 8 bits.
HAVE_4_BIT_TARGETS = "granite", "1.7B"


class Subject:
    """Forms are made when first needed."""

    def __init__(self, key: str, part: OfModels) -> None:
        self.key, self.name, self.part = key, MODELS[key], part
        self.label = self.name.rpartition("/")[2]
        self.quantizing_seconds: dict[str, float] = {}
        self._quantized: dict[str, Any] = {}
        wanted, unwanted = ["*.json", "*.safetensors", "merges.txt"], ["*/*"]
        self.checkpoint = Path(
            huggingface_hub.snapshot_download(
                self.name, allow_patterns=wanted, ignore_patterns=unwanted
            )
        )

    def plain(self, dtype: torch.dtype = torch.bfloat16) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=dtype)

    def accelerated(self, quantize: str | None, **options: Any) -> tuple[Any, float]:
        """A new model, and the seconds that `accelerate` took."""
        model, start = self.plain(), time.perf_counter()
        hf.accelerate(model, quantize, **options)
        return model, time.perf_counter() - start

    def ours(self, scheme: str) -> Any:
        if scheme not in self._quantized:
            if scheme == "w4a8" and not {"accuracy", "calibration"} & set(self.part.rows):
                self._quantized[scheme] = hf.load(self._saved(scheme))
            else:
                self._quantized[scheme], self.quantizing_seconds[scheme] = self.accelerated(scheme)
        return self._quantized[scheme]

    def _saved(self, scheme: str) -> Path:
        """Spares the search where only speed counts. It is made anew when the recipe changes."""

        def save(new: Path) -> None:
            for outdated in folder.glob(f"{scheme}-*"):
                shutil.rmtree(outdated)
            self.accelerated(scheme)[0].save_pretrained(new)

        sources = sorted(Path(hf.__file__).parent.glob("quantize/*.py"))
        recipe = zlib.crc32(b"".join(path.read_bytes() for path in sources))
        folder = CACHE / "quantized" / self.checkpoint.name
        return kept(folder / f"{scheme}-{recipe:08x}", save)

    def tokens(self, text: str) -> Tensor:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.checkpoint)
        return torch.tensor(tokenizer(text).input_ids)

    @functools.cached_property
    def _news(self) -> Tensor:
        return self.tokens(texts.news())

    def text(self, sequences: int, count: int) -> Tensor:
        return self._news[: sequences * count].view(sequences, count)

    def peer(
        self, form: str, flash_attention: bool, sequences: int, capacity: int
    ) -> contextlib.AbstractContextManager[Peer[Context]]:
        weights = install.weights(self.checkpoint, form)
        return started(weights, torch.get_num_threads(), flash_attention, sequences, capacity)

    def onnx_forms(self, scheme: str) -> tuple[str, ...]:
        """Those of ONNX Runtime GenAI that stand beside our scheme, if it takes part."""
        takes_part = "onnx" in self.part.rows and onnx.can_convert(self.checkpoint)
        return _ONNX_FORMS[scheme] if takes_part else ()

    def onnx_peer(self, form: str) -> contextlib.AbstractContextManager[Peer[Model]]:
        return apart(Model, onnx.model(self.checkpoint, form), torch.get_num_threads())
