"""A step of LoRA training on a quantized model, beside the float ones."""

from __future__ import annotations

import ctypes
import functools
import multiprocessing
import re
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import peft
import torch

from bench.models.subject import Subject
from bench.selection import OfModels
from bench.table import Table
from bench.timing import take_turns
from opwright import hf

_MODEL, _TOKENS, _RANK, _STEPS = "360M", 128, 16, 3
_FLOATS = {"bfloat16": torch.bfloat16, "float32": torch.float32}
_FORMS = *_FLOATS, "w8a8", "w4a8"


def _megabytes(field: str) -> float:
    [size] = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(size) * 1024 / 1e6


class _Trainee:
    """One form of the model, alone in its process, so that the peak of memory is its own."""

    def __init__(self, form: str, threads: int) -> None:
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        subject, self.libraries = Subject(_MODEL, OfModels()), _megabytes("VmRSS")
        base = subject.plain(_FLOATS.get(form, torch.bfloat16))
        for parameter in base.parameters():  # a file that others have mapped would stay resident
            parameter.data = parameter.data.clone()
        if form not in _FLOATS:
            hf.accelerate(base, form)
        config = peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear")
        self.model, self.ids = peft.get_peft_model(base, config).train(), subject.text(1, _TOKENS)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 2e-4, fused=True)
        self.losses: list[float] = []
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew

    def step(self) -> float:
        start = time.perf_counter()
        loss = self.model(self.ids, labels=self.ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())
        return time.perf_counter() - start


_trainee = functools.cache(_Trainee)


def _step(form: str, threads: int) -> float:
    return _trainee(form, threads).step()


def _outcome(form: str, threads: int) -> tuple[float, list[float]]:
    """The peak of resident memory in MB, and the losses."""
    trainee = _trainee(form, threads)
    return _megabytes("VmHWM") - trainee.libraries, trainee.losses


def compare() -> Iterator[Table]:
    title = f"SmolLM2-{_MODEL}, LoRA of rank {_RANK} on all linear layers, {_TOKENS} tokens a step"
    ratios = (f"speed over {form}" for form in _FLOATS)
    table = Table("lora", title, "form", "step ms", *ratios, "peak MB", "first loss", "last")
    threads, context = torch.get_num_threads(), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {form: stack.enter_context(ProcessPoolExecutor(1, context)) for form in _FORMS}

        def step(form: str) -> float:
            return pools[form].submit(_step, form, threads).result()

        for form in _FORMS:
            step(form)  # loads the model, and makes the optimizer's state
        race = take_turns({form: functools.partial(step, form) for form in _FORMS}, _STEPS)
        for form in _FORMS:
            peak, losses = pools[form].submit(_outcome, form, threads).result()
            if not losses[-1] < losses[0]:
                raise RuntimeError(f"{form} does not learn: its losses are {losses}")
            speedups = (race.speedup(form, over) for over in _FLOATS)
            table.add(form, 1e3 * race.seconds(form), *speedups, peak, losses[0], losses[-1])
    yield table
