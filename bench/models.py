"""Whole models through `generate`, beside llama.cpp on the same weights."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import Tensor

from bench import accuracy, ceilings, generating, texts
from bench.cache import CACHE, kept
from bench.llama_cpp import install
from bench.llama_cpp.peer import Context, Peer, started
from bench.selection import MODELS, Selection
from bench.table import Cell, Table
from bench.timing import Race, SelfTimed, take_turns
from opwright import hf

PEER_FORM = "Q8_0"
SHORT, LONG, PROMPT, BATCH = 32, 2000, 512, 8
ROUNDS, PROMPT_ROUNDS = 7, 3
OURS = "Opwright"

Rows = Iterator[tuple[Cell, ...]]


class _Subject:
    """One pretrained model, in each form that is compared. Forms are made when first needed."""

    def __init__(self, key: str, rounds: int | None = None) -> None:
        self.key, self.name, self.rounds = key, MODELS[key], rounds
        self.label = self.name.rpartition("/")[2]
        wanted, unwanted = ["*.json", "*.safetensors", "merges.txt"], ["*/*"]
        self.checkpoint = Path(
            huggingface_hub.snapshot_download(
                self.name, allow_patterns=wanted, ignore_patterns=unwanted
            )
        )

    def accelerated(self, quantize: str | None) -> Any:
        auto = transformers.AutoModelForCausalLM
        model = auto.from_pretrained(self.checkpoint, dtype=torch.bfloat16)
        hf.accelerate(model, quantize)
        return model

    @functools.cached_property
    def int8(self) -> Any:
        return self.accelerated("w8a8")

    @functools.cached_property
    def _news(self) -> Tensor:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.checkpoint)
        return torch.tensor(tokenizer(texts.news()).input_ids)

    def text(self, sequences: int, count: int) -> Tensor:
        return self._news[: sequences * count].view(sequences, count)

    def peer(
        self, form: str, flash_attention: bool, sequences: int, capacity: int
    ) -> contextlib.AbstractContextManager[Peer]:
        weights = install.weights(self.checkpoint, form)
        return started(weights, torch.get_num_threads(), flash_attention, sequences, capacity)

    @contextlib.contextmanager
    def peers(self, form: str, sequences: int, capacity: int) -> Iterator[dict[str, Peer]]:
        """With and without flash attention. Which is faster depends on the work."""
        with (
            self.peer(form, False, sequences, capacity) as plain,
            self.peer(form, True, sequences, capacity) as flash,
        ):
            yield {form: plain, f"{form}, flash": flash}

    @contextlib.contextmanager
    def peer_step_timers(self, form: str, ids: Tensor, steps: int) -> Iterator[SelfTimed]:
        tokens, timers = ids.numpy(), dict[str, Callable[[], float]]()
        with self.peers(form, len(ids), ids.shape[1] + steps) as peers:
            for name, call in peers.items():
                call(Context.fill, tokens[:, :-1])
                timers[name] = partial(call, Context.step_seconds, tokens, steps)
            yield timers


# ---- Speed ----


def _steps(model: Any) -> int:
    """The tokens of a turn. They read about 6 GB, so that turns are short on any model."""
    return min(max(round(6e9 / generating.token_bytes(model, 0)), 4), 32)


def _around(ours: Callable[[], float], peers: SelfTimed) -> SelfTimed:
    """Our turn is next to that of each peer."""
    before, after = peers.items()
    return dict([before, (OURS, ours), after])


def _cells(
    race: Race, name: str, tokens: int, other: str, other_tokens: int, target: float | None
) -> tuple[Cell, ...]:
    """The columns from "tokens/s" to "target", given the tokens that each one's seconds are for."""
    ratio = race.speedup(name, other) * tokens / other_tokens
    verdict = "" if target is None else f"{target}{'' if ratio >= target else ', missed'}"
    return tokens / race.seconds(name), other, other_tokens / race.seconds(other), ratio, verdict


def _one_sequence(
    subject: _Subject, model: Any, form: str, context: int, target: float
) -> tuple[Cell, ...]:
    ids, steps = subject.text(1, context), _steps(model)
    ours = generating.step_timer(model, ids, steps)
    with subject.peer_step_timers(form, ids, steps) as peers:
        before = ceilings.bandwidth()
        race = take_turns(_around(ours, peers), subject.rounds or ROUNDS)
        bandwidth = (before + ceilings.bandwidth()) / 2
    size = generating.token_bytes(model, context + steps // 2)
    share = f"{size / race.seconds(OURS) / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
    return *_cells(race, OURS, 1, race.fastest(peers), 1, target), size / 1e6, share


def _decoding(subject: _Subject) -> Rows:
    target = 1.0 if subject.key == "1.7B" else 1.1
    yield "decoding", *_one_sequence(subject, subject.int8, PEER_FORM, SHORT, target)


def _long(subject: _Subject) -> Rows:
    yield f"after {LONG:,}", *_one_sequence(subject, subject.int8, PEER_FORM, LONG, 1.2)


def _bf16(subject: _Subject) -> Rows:
    yield "decoding in bf16", *_one_sequence(subject, subject.accelerated(None), "bf16", SHORT, 1.0)


def _prompt(subject: _Subject) -> Rows:
    ids = subject.text(1, PROMPT)
    ours = partial(generating.prompt_seconds, subject.int8, ids)
    ours()  # records the program
    with subject.peers(PEER_FORM, 1, PROMPT) as peers:
        timers: SelfTimed = {}
        for name, call in peers.items():
            call(Context.prompt_seconds, ids[:, :SHORT].numpy())  # maps the weights
            timers[name] = partial(call, Context.prompt_seconds, ids.numpy())
        race = take_turns(_around(ours, timers), subject.rounds or PROMPT_ROUNDS)
    yield f"prompt of {PROMPT}", *_cells(race, OURS, PROMPT, race.fastest(timers), PROMPT, 2.5)


def _batch(subject: _Subject) -> Rows:
    ids, steps = subject.text(BATCH, SHORT), max(_steps(subject.int8) // 2, 3)
    one, many = (generating.step_timer(subject.int8, rows, steps) for rows in (ids[:1], ids))
    with (
        subject.peer_step_timers(PEER_FORM, ids, steps) as peers,
        subject.peer_step_timers(PEER_FORM, ids[:1], steps) as singles,
    ):
        singles = {f"one sequence, {name}": timer for name, timer in singles.items()}
        timers = {"one sequence": one} | _around(many, peers) | singles
        race = take_turns(timers, subject.rounds or ROUNDS)
    work, best = f"{BATCH} sequences", race.fastest(peers)
    yield work, *_cells(race, OURS, BATCH, "one sequence", 1, 5.0)
    yield work, *_cells(race, OURS, BATCH, best, BATCH, None)
    yield f"{work} in llama.cpp", *_cells(race, best, BATCH, race.fastest(singles), 1, None)


@contextlib.contextmanager
def _busy_cores() -> Iterator[None]:
    """A spinning process for each core. They end with this one, even if it is killed."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield


def _busy(subject: _Subject) -> Rows:
    timer = generating.step_timer(subject.int8, subject.text(1, SHORT), _steps(subject.int8) // 2)
    usual = torch.get_num_threads()

    def on(threads: int) -> float:
        torch.set_num_threads(threads)
        seconds = timer()
        torch.set_num_threads(usual)
        return seconds

    timers: SelfTimed = {OURS: partial(on, 2), "one thread": partial(on, 1)}
    take_turns(timers, 1)  # records the programs for these counts
    with _busy_cores():
        race = take_turns(timers, subject.rounds or ROUNDS)
    yield "two threads, busy cores", *_cells(race, OURS, 1, "one thread", 1, 0.7)


SPEEDS: dict[str, Callable[[_Subject], Rows]] = {
    "decoding": _decoding,
    "long": _long,
    "prompt": _prompt,
    "batch": _batch,
    "busy": _busy,
    "bf16": _bf16,
}


# ---- Accuracy ----


def _kept_tensor(path: Path, make: Callable[[], Tensor]) -> Tensor:
    tensor: Tensor = torch.load(kept(path, lambda new: torch.save(make(), new)))
    return tensor


def _accuracy(subject: _Subject) -> Rows:
    """Only our own predictions are made anew in each run."""
    windows = subject.text(accuracy.WINDOWS, accuracy.WINDOW)
    text = f"{zlib.crc32(windows.numpy().tobytes()):08x}"

    def of_transformers() -> Tensor:
        return accuracy.float_predictions(subject.name, torch.bfloat16, {"": windows})[""]

    def of_peer(form: str) -> Tensor:
        def predict() -> Tensor:
            with subject.peer(form, True, 1, accuracy.WINDOW) as call:
                rows = windows[:, None, :-1].numpy()
                logits = [call(Context.logits, row, accuracy.WINDOW // 2)[0] for row in rows]
            return torch.cat([torch.from_numpy(part) for part in logits]).log_softmax(-1)

        path = install.weights(subject.checkpoint, form).with_suffix(f".{text}.pt")
        return _kept_tensor(path, predict)

    def row(form: str, size: int, got: Tensor, want: Tensor, origin: str) -> tuple[Cell, ...]:
        divergence, _, same_top_token = accuracy.distances(want, got, windows)
        return subject.label, form, size / 1e6, origin, divergence, same_top_token

    def size_of(form: str) -> int:
        return install.weights(subject.checkpoint, form).stat().st_size

    folder = CACHE / f"transformers-{transformers.__version__}"
    floats = _kept_tensor(folder / f"{subject.checkpoint.name}.{text}.pt", of_transformers)
    ours, peer_floats = accuracy.predictions(subject.int8, windows), of_peer("bf16")
    yield row(OURS, generating.weight_bytes(subject.int8), ours, floats, "transformers")
    yield row(PEER_FORM, size_of(PEER_FORM), of_peer(PEER_FORM), peer_floats, "llama.cpp")
    yield row("llama.cpp's bf16", size_of("bf16"), peer_floats, floats, "transformers")


# ---- Memory ----


def _resident_bytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _growth(key: str, threads: int) -> list[tuple[Cell, ...]]:
    """Needs a fresh process, where no freed memory can take up the growth unseen."""
    torch.set_num_threads(threads)
    subject = _Subject(key)
    model, ids = subject.int8, subject.text(1, SHORT)
    generating.generate(model, ids, 4)  # records the programs
    ctypes.CDLL(None).malloc_trim(0)
    sizes = generating.at_each_token(_resident_bytes, model, ids, 1 + LONG)
    rows: list[tuple[Cell, ...]] = []
    for count in range(LONG // 4, LONG + 1, LONG // 4):
        figures = sizes[count], sizes[count] - sizes[0], generating.cache_bytes(model.config, count)
        rows.append((subject.label, str(count), *(size / 1e6 for size in figures)))
    return rows


def _memory(key: str) -> Table:
    columns = "model", "new tokens", "resident MB", "growth MB", "the cache's growth MB"
    table = Table("models-memory", "Memory during one call of `generate`", *columns)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for row in process.submit(_growth, key, torch.get_num_threads()).result():
            table.add(*row)
    return table


# ---- The tables ----


def _speed_table() -> Table:
    return Table(
        "models-speed",
        f"Through `generate`, beside llama.cpp from llama-cpp-python {install.VERSION}",
        *("model", "work", "tokens/s", "beside", "its tokens/s", "ratio", "target"),
        *("MB a token", "ceiling"),
    )


def compare(selection: Selection) -> Iterator[Table]:
    works = [work for name, work in SPEEDS.items() if name in selection.rows]
    speeds = _speed_table() if works else None
    distances: list[tuple[Cell, ...]] = []
    for key in selection.models:
        subject = _Subject(key, selection.rounds)
        if speeds:
            for row in (row for work in works for row in work(subject)):
                speeds.add(subject.label, *row, *[""] * (len(speeds.columns) - 1 - len(row)))
        if "accuracy" in selection.rows:
            distances += _accuracy(subject)
    if speeds:
        prompts = [float(row["ratio"]) for row in speeds.rows if "prompt" in str(row["work"])]
        if len(prompts) == len(MODELS):
            speeds.note(
                f"prompts: geometric mean {statistics.geometric_mean(prompts):.2f}, target 3.5"
            )
        yield speeds
    if distances:
        columns = "model", "form", "MB", "from the bf16 of", "KL", "same top token"
        table = Table("models-accuracy", "Size, and distance from bfloat16 on news", *columns)
        for row in distances:
            table.add(*row)
        yield table
    if "memory" in selection.rows:
        yield _memory(selection.models[0])
