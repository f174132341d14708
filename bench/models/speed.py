"""The speed of `generate`, in turns with llama.cpp, ONNX Runtime GenAI and plain transformers."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench import ceilings, cpu, generating
from bench.llama_cpp.peer import Context
from bench.models.subject import HAVE_4_BIT_TARGETS, PEER_FORMS, Subject
from bench.onnx_genai.peer import Model
from bench.processes import Peer
from bench.table import Cell, verdict
from bench.timing import Race, SelfTimed, take_turns

SHORT, LONG, PROMPT, BATCH = 32, 2000, 512, 8
ROUNDS, PROMPT_ROUNDS = 7, 3
DECODING_WORK, PROMPT_WORK = "decoding", f"prompt of {PROMPT}"
PLAIN = "transformers"
COLUMNS = (
    *("scheme", "work", "tokens/s", "beside", "its tokens/s", "ratio", "target"),
    *("MB a token", "ceiling"),
)

_FLASH = ", flash"

Rows = Iterator[tuple[Cell, ...]]
_Timer = Callable[[], float]


def _peer_names(scheme: str) -> list[str]:
    return [form + attention for form in PEER_FORMS[scheme] for attention in ("", _FLASH)]


def _step_timer(ids: Tensor, steps: int, call: Peer[Context]) -> _Timer:
    call(Context.fill, ids[:, :-1].numpy())
    return partial(call, Context.step_seconds, ids.numpy(), steps)


def _prompt_timer(ids: Tensor, call: Peer[Context]) -> _Timer:
    call(Context.prompt_seconds, ids[:, :SHORT].numpy())  # maps the weights
    return partial(call, Context.prompt_seconds, ids.numpy())


def _steps(model: Any) -> int:
    """The tokens of a turn. They read about 6 GB, so that turns are short on any model."""
    return min(max(round(6e9 / generating.token_bytes(model, 0)), 4), 32)


def _around(scheme: str, ours: _Timer, peers: SelfTimed) -> SelfTimed:
    """Our turn is in the middle of the peers'."""
    if scheme in peers:
        raise ValueError(f"a peer has our name, {scheme!r}, and would be compared with itself")
    turns = list(peers.items())
    turns.insert(len(turns) // 2, (scheme, ours))
    return dict(turns)


def _with_slower_attention(race: Race) -> list[str]:
    """Attention costs the same whatever the weights, so all forms decide together."""
    flash = [name for name in race.rounds if name.endswith(_FLASH)]
    plain = [name.removesuffix(_FLASH) for name in flash]
    return max(plain, flash, key=lambda names: sum(map(race.seconds, names)))


def _cells(
    race: Race, name: str, tokens: int, other: str, other_tokens: int, target: float | None
) -> tuple[Cell, ...]:
    """The columns from "tokens/s" to "target", given the tokens that each one's seconds are for."""
    ratio = race.speedup(name, other) * tokens / other_tokens
    outcome = "" if target is None else verdict(target, ratio >= target)
    return tokens / race.seconds(name), other, other_tokens / race.seconds(other), ratio, outcome


@contextlib.contextmanager
def _busy_cores() -> Iterator[None]:
    """A spinning process for each core. They end with this one, even if it is killed."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield


class Speeds:
    """Those of one model. Decoding and the prompt have every scheme; other work has the first."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._part = subject, subject.part
        self._scheme = subject.part.schemes[0]
        self.tokens_a_second: dict[str, dict[str, float]] = {}  # by work and form

    def rows(self) -> Rows:
        works = {"decoding": self._decoding, "prompt": self._prompt, "long": self._long}
        works |= {"batch": self._batch, "busy": self._busy, "bf16": self._bf16}
        for name, work in works.items():
            if name in self._part.rows:
                for row in work():
                    yield *row, *[""] * (len(COLUMNS) - len(row))

    def _target(self, scheme: str, w8a8: float, w4a8: float | None = None) -> float | None:
        if scheme == "w4a8":
            return w4a8 if self._subject.key in HAVE_4_BIT_TARGETS else None
        return w8a8

    @contextlib.contextmanager
    def _peers(
        self, scheme: str, ids: Tensor, steps: int, timer: Callable[[Peer[Context]], _Timer]
    ) -> Iterator[SelfTimed]:
        """With and without flash attention. Which is faster depends on the work."""
        with contextlib.ExitStack() as stack:
            timers = {}
            for name in _peer_names(scheme):
                form, is_flash = name.removesuffix(_FLASH), name.endswith(_FLASH)
                peer = self._subject.peer(form, is_flash, len(ids), ids.shape[1] + steps)
                timers[name] = timer(stack.enter_context(peer))
            yield timers

    def _stepping_peers(
        self, scheme: str, ids: Tensor, steps: int
    ) -> contextlib.AbstractContextManager[SelfTimed]:
        return self._peers(scheme, ids, steps, partial(_step_timer, ids, steps))

    @contextlib.contextmanager
    def _onnx_peers(
        self, scheme: str, timed: Callable[..., float], *arguments: object
    ) -> Iterator[SelfTimed]:
        with contextlib.ExitStack() as stack:
            timers: SelfTimed = {}
            for form in self._subject.onnx_forms(scheme):
                call = stack.enter_context(self._subject.onnx_peer(form))
                timers[form] = partial(call, timed, *arguments)
                timers[form]()  # grows its arena
            yield timers

    def _beside_onnx(self, race: Race, scheme: str, work: str, tokens: int) -> Rows:
        if forms := self._subject.onnx_forms(scheme):
            yield scheme, work, *_cells(race, scheme, tokens, race.fastest(forms), tokens, None)

    def _note(self, work: str, race: Race, tokens: int) -> None:
        """Keeps the speed of each form, with its faster attention."""
        best = self.tokens_a_second[work] = {}
        for name in race.rounds:
            form = name.removesuffix(_FLASH)
            best[form] = max(best.get(form, 0), tokens / race.seconds(name))

    def _one_sequence(
        self, work: str, models: dict[str, Any], context: int, target: Callable[[str], float | None]
    ) -> Rows:
        ids, timers = self._subject.text(1, context), dict[str, _Timer]()
        steps = {name: _steps(model) for name, model in models.items()}
        with contextlib.ExitStack() as stack:
            for name, model in models.items():
                ours, peers = generating.step_timer(model, ids, steps[name]), {}
                if name != PLAIN:
                    peers = stack.enter_context(self._stepping_peers(name, ids, steps[name]))
                if name != PLAIN and work == DECODING_WORK:
                    timed = Model.step_seconds, ids.numpy(), steps[name]
                    peers |= stack.enter_context(self._onnx_peers(name, *timed))
                timers |= _around(name, ours, peers)
            before = ceilings.bandwidth()
            race = take_turns(timers, self._part.rounds or ROUNDS)
            bandwidth = (before + ceilings.bandwidth()) / 2
        self._note(work, race, 1)
        for scheme in (name for name in models if name != PLAIN):
            size = generating.token_bytes(models[scheme], context + steps[scheme] // 2)
            share = f"{size / race.seconds(scheme) / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
            cells = _cells(race, scheme, 1, race.fastest(_peer_names(scheme)), 1, target(scheme))
            yield scheme, work, *cells, size / 1e6, share
            if work == DECODING_WORK:
                yield from self._beside_onnx(race, scheme, work, 1)

    def _ours(self, schemes: Iterable[str]) -> dict[str, Any]:
        return {scheme: self._subject.ours(scheme) for scheme in schemes}

    def _decoding(self) -> Rows:
        models = self._ours(self._part.schemes)
        if PLAIN in self._part.rows:
            models[PLAIN] = self._subject.plain()
        target = partial(self._target, w8a8=1.0 if self._subject.key == "1.7B" else 1.1, w4a8=1.05)
        return self._one_sequence(DECODING_WORK, models, SHORT, target)

    def _long(self) -> Rows:
        models, target = self._ours([self._scheme]), partial(self._target, w8a8=1.2)
        return self._one_sequence(f"after {LONG:,}", models, LONG, target)

    def _bf16(self) -> Rows:
        model, _ = self._subject.accelerated(None)
        return self._one_sequence("decoding in bf16", {"float": model}, SHORT, lambda _: 1.0)

    def _prompt(self) -> Rows:
        ids, timers = self._subject.text(1, PROMPT), dict[str, _Timer]()
        with contextlib.ExitStack() as stack:
            for scheme, model in self._ours(self._part.schemes).items():
                ours = partial(generating.prompt_seconds, model, ids)
                ours()  # records the program
                peers = self._peers(scheme, ids, 0, partial(_prompt_timer, ids))
                others = self._onnx_peers(scheme, Model.prompt_seconds, ids.numpy())
                both = stack.enter_context(peers) | stack.enter_context(others)
                timers |= _around(scheme, ours, both)
            if PLAIN in self._part.rows:
                plain = self._subject.plain(torch.bfloat16 if cpu.has_bf16() else torch.float32)
                generating.prompt_seconds(plain, ids[:, :SHORT])
                timers[PLAIN] = partial(generating.prompt_seconds, plain, ids)
            rounds = self._part.rounds or PROMPT_ROUNDS
            race = take_turns(timers, rounds, leaving=_with_slower_attention)
        self._note(PROMPT_WORK, race, PROMPT)
        for scheme in self._part.schemes:
            best = race.fastest(name for name in _peer_names(scheme) if name in race.rounds)
            target = self._target(scheme, w8a8=2.5, w4a8=1.8)
            yield scheme, PROMPT_WORK, *_cells(race, scheme, PROMPT, best, PROMPT, target)
            yield from self._beside_onnx(race, scheme, PROMPT_WORK, PROMPT)

    def _batch(self) -> Rows:
        scheme, model = self._scheme, self._subject.ours(self._scheme)
        ids, steps = self._subject.text(BATCH, SHORT), max(_steps(model) // 2, 3)
        one, many = (generating.step_timer(model, rows, steps) for rows in (ids[:1], ids))
        with (
            self._stepping_peers(scheme, ids, steps) as peers,
            self._stepping_peers(scheme, ids[:1], steps) as singles,
        ):
            singles = {f"one sequence, {name}": timer for name, timer in singles.items()}
            timers = {"one sequence": one} | _around(scheme, many, peers) | singles
            race = take_turns(timers, self._part.rounds or ROUNDS)
        work, best, target = f"{BATCH} sequences", race.fastest(peers), self._target(scheme, 5.0)
        yield scheme, work, *_cells(race, scheme, BATCH, "one sequence", 1, target)
        yield scheme, work, *_cells(race, scheme, BATCH, best, BATCH, None)
        yield best, work, *_cells(race, best, BATCH, race.fastest(singles), 1, None)

    def _busy(self) -> Rows:
        scheme, model = self._scheme, self._subject.ours(self._scheme)
        timer = generating.step_timer(model, self._subject.text(1, SHORT), _steps(model) // 2)
        usual = torch.get_num_threads()

        def on(threads: int) -> float:
            torch.set_num_threads(threads)
            seconds = timer()
            torch.set_num_threads(usual)
            return seconds

        timers: SelfTimed = {scheme: partial(on, 2), "one thread": partial(on, 1)}
        take_turns(timers, 1)  # records the programs for these counts
        with _busy_cores():
            race = take_turns(timers, self._part.rounds or ROUNDS)
        cells = _cells(race, scheme, 1, "one thread", 1, self._target(scheme, 0.7))
        yield scheme, "two threads, busy cores", *cells
