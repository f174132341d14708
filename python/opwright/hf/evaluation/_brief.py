"""The last line of `opwright quantize`. It keeps to that command's memory: both models' matrices
are deferred, and only the outputs for one short text are held."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opwright._printable import printable
from opwright.hf import _deferred
from opwright.hf._accelerate import accelerate
from opwright.hf._progress import shown
from opwright.hf.checkpoint._named import Named, without_their_bars
from opwright.hf.evaluation._distance import Distance, Outputs
from opwright.hf.evaluation._evaluate import summed_up
from opwright.hf.evaluation._evaluation import line_of
from opwright.hf.evaluation._task import check_reads_text, task_for
from opwright.hf.quantize._calibration import evaluating

_TOKENS = 512


class Brief:
    """Making one runs the quantized model, whose layers are gone once they are saved. The float
    one runs later, when an interruption no longer loses the checkpoint."""

    def __init__(self, named: Named, model: Any) -> None:
        self._named, self._dtype, self._line = named, model.dtype, ""
        with self._excusing():
            check_reads_text(named.model_class)
            tokenizer = named.tokenizer("evaluating")
            self._task = task_for(named.model_class, named.config, tokenizer, None, _TOKENS)
            self._got = self._outputs(model, "Evaluating")

    def line(self) -> str:
        if not self._line:
            with self._excusing():
                self._line = line_of(summed_up(self._distance(), self._task))
        return self._line

    def _distance(self) -> Distance:
        with without_their_bars():
            reference = self._named.model(self._dtype, in_memory=False)
        with _deferred.reading():
            accelerate(reference)
        distance, wanted = Distance(), self._outputs(reference, "Running the float model")
        for want, got, window in zip(wanted, self._got, self._task.windows(), strict=True):
            distance.add(want, got, self._task.following(window))
        return distance

    def _outputs(self, model: Any, title: str) -> list[Outputs]:
        with evaluating(model), _deferred.reading():
            return [self._task.run(model, w) for w in shown(self._task.windows(), title, "window")]

    @contextmanager
    def _excusing(self) -> Iterator[None]:
        """The checkpoint is good even if the model cannot run on text alone."""
        try:
            yield
        except Exception as error:
            words = " ".join(str(error).split()) or type(error).__name__
            self._line = f"Not evaluated: {printable(words)}"
