"""The size of each form, and its distance from bfloat16."""

from __future__ import annotations

import functools
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from bench import accuracy, generating, texts
from bench.cache import CACHE, kept
from bench.llama_cpp import install
from bench.llama_cpp.peer import Context
from bench.models.subject import HAVE_4_BIT_TARGETS, PEER_FORMS, Subject
from bench.onnx_genai import install as onnx
from bench.onnx_genai.peer import Model
from bench.processes import Peer
from bench.table import Cell, verdict

COLUMNS = "form", "MB", "from the bf16 of", "KL", "same top token"
TARGET_COLUMNS = "what", "w4a8", "Q4_K_M", "ratio", "at most"
PEER_FLOATS, CALIBRATED = "llama.cpp's bf16", "w4a8, calibrated"

_CALIBRATION_WINDOWS = 4
_MOST_SECONDS = 180  # to quantize the largest model


class _Distance(NamedTuple):
    megabytes: float
    origin: str
    divergence: str
    same_top_token: str


def _kept_tensor(path: Path, make: Callable[[], Tensor]) -> Tensor:
    tensor: Tensor = torch.load(kept(path, lambda new: torch.save(make(), new)))
    return tensor


def _saved_bytes(model: Any) -> int:
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        model.save_pretrained(folder)
        return sum(file.stat().st_size for file in Path(folder).iterdir())


class Distances:
    """Those of one model. Only our own predictions are made anew in each run."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._windows = subject.text(accuracy.WINDOWS, accuracy.WINDOW)
        self._text = f"{zlib.crc32(self._windows.numpy().tobytes()):08x}"
        self._forms: dict[str, _Distance] = {}
        self._seconds: dict[str, float] = {}

    @functools.cached_property
    def _floats(self) -> Tensor:
        def predict() -> Tensor:
            windows = {"": self._windows}
            return accuracy.float_predictions(self._subject.name, torch.bfloat16, windows)[""]

        folder = CACHE / f"transformers-{transformers.__version__}"
        return _kept_tensor(folder / f"{self._subject.checkpoint.name}.{self._text}.pt", predict)

    def _predictions(self, call: Peer[Any], logits: Callable[..., Any]) -> Tensor:
        rows = self._windows[:, None, :-1].numpy()
        parts = [call(logits, row, accuracy.WINDOW // 2)[0] for row in rows]
        return torch.cat([torch.from_numpy(part) for part in parts]).log_softmax(-1)

    def _peer_predictions(self, form: str) -> Tensor:
        def predict() -> Tensor:
            with self._subject.peer(form, True, 1, accuracy.WINDOW) as call:
                return self._predictions(call, Context.logits)

        weights = install.weights(self._subject.checkpoint, form)
        return _kept_tensor(weights.with_suffix(f".{self._text}.pt"), predict)

    def _distance(self, size: int, got: Tensor, origin: str) -> _Distance:
        want = self._floats if origin == "transformers" else self._peer_predictions("bf16")
        divergence, _, same_top_token = accuracy.distances(want, got, self._windows)
        return _Distance(size / 1e6, origin, divergence, same_top_token)

    def _of_ours(self, model: Any) -> _Distance:
        got = accuracy.predictions(model, self._windows)
        return self._distance(generating.weight_bytes(model), got, "transformers")

    def _of_peer(self, form: str, origin: str = "llama.cpp") -> _Distance:
        size = install.weights(self._subject.checkpoint, form).stat().st_size
        return self._distance(size, self._peer_predictions(form), origin)

    def _of_onnx(self, form: str) -> _Distance:
        def predict() -> Tensor:
            with self._subject.onnx_peer(form) as call:
                return self._predictions(call, Model.logits)

        checkpoint = self._subject.checkpoint
        got = _kept_tensor(onnx.model(checkpoint, form) / f"{self._text}.pt", predict)
        return self._distance(onnx.weight_bytes(checkpoint, form), got, "transformers")

    def _calibrate(self) -> None:
        ids = self._subject.tokens(texts.other_news())[: _CALIBRATION_WINDOWS * accuracy.WINDOW]
        calibration = ids.view(_CALIBRATION_WINDOWS, -1)
        model, seconds = self._subject.accelerated("w4a8", calibration=calibration)
        self._forms[CALIBRATED], self._seconds[CALIBRATED] = self._of_ours(model), seconds

    def measure(self) -> None:
        subject, part = self._subject, self._subject.part
        for scheme in part.schemes:
            self._forms[scheme] = self._of_ours(subject.ours(scheme))
            if scheme == "w4a8":
                self._seconds[scheme] = subject.quantizing_seconds[scheme]
                if "calibration" in part.rows and subject.key in HAVE_4_BIT_TARGETS:
                    self._calibrate()
            self._forms |= {form: self._of_peer(form) for form in PEER_FORMS[scheme]}
            self._forms |= {form: self._of_onnx(form) for form in subject.onnx_forms(scheme)}
        self._forms[PEER_FLOATS] = self._of_peer("bf16", "transformers")

    def rows(self) -> Iterator[tuple[Cell, ...]]:
        return ((form, *distance) for form, distance in self._forms.items())

    def target_rows(self) -> Iterator[tuple[Cell, ...]]:
        if "w4a8" not in self._forms or self._subject.key not in HAVE_4_BIT_TARGETS:
            return
        ours, peer = self._forms["w4a8"], self._forms["Q4_K_M"]
        figures: list[tuple[str, Cell, Cell, float]] = [
            ("MB in memory", ours.megabytes, peer.megabytes, 1.12),
            ("MB saved", _saved_bytes(self._subject.ours("w4a8")) / 1e6, peer.megabytes, 1.12),
            ("KL", ours.divergence, peer.divergence, 1.1),
        ]
        if calibrated := self._forms.get(CALIBRATED):
            figures.append(("KL, calibrated", calibrated.divergence, peer.divergence, 1.0))
        for what, our, its, target in figures:
            ratio = float(our) / float(its)
            yield what, our, its, ratio, verdict(target, ratio <= target)
        for form, seconds in self._seconds.items():
            outcome = verdict(_MOST_SECONDS, seconds <= _MOST_SECONDS) if form == "w4a8" else ""
            yield form.replace("w4a8", "seconds to quantize"), seconds, "", "", outcome
