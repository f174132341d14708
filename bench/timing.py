"""Timing contenders in turn, so that all of them meet the same noise."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

Contenders = dict[str, Callable[[], object]]
SelfTimed = dict[str, Callable[[], float]]  # each returns its seconds

_WARM_UP_SECONDS = 0.004  # also lets the threads of the last contender stop spinning
_ROUND_SECONDS = 0.01
_LONG_SECONDS = 0.2  # a call that needs no warming up
_MOST_ROUNDS = 101
_PAUSE_SECONDS = 0.03  # until the threads of another process have stopped spinning


@dataclass(frozen=True)
class Race:
    rounds: dict[str, list[float]]

    def seconds(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def fastest(self, names: Iterable[str]) -> str:
        return min(names, key=self.seconds)

    def speedup(self, name: str, over: str) -> float:
        """The median of the rounds' ratios."""
        pairs = zip(self.rounds[over], self.rounds[name], strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)


def _mean_time(function: Callable[[], object], at_least: float, batch: int) -> float:
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < at_least:
        for _ in range(batch):
            function()
        calls += batch
    return (time.perf_counter() - start) / calls


def race(contenders: Contenders, seconds: float = 3, fewest_rounds: int = 9) -> Race:
    names = list(contenders)
    rounds: dict[str, list[float]] = {name: [] for name in names}
    for function in contenders.values():
        function()
    start = time.perf_counter()
    for turn in range(_MOST_ROUNDS):
        if turn >= fewest_rounds and time.perf_counter() - start > seconds:
            break
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            estimate = _mean_time(contenders[name], _WARM_UP_SECONDS, 1)
            if estimate > _LONG_SECONDS:
                rounds[name].append(estimate)
                continue
            batch = max(1, int(_ROUND_SECONDS / 10 / estimate))
            rounds[name].append(_mean_time(contenders[name], _ROUND_SECONDS, batch))
    return Race(rounds)


def trial(forms: Mapping[str, Callable[[], object]]) -> str:
    """The fastest of one contender's forms, where racing them all would take too long."""
    if len(forms) == 1:
        return next(iter(forms))
    rounds = race(dict(forms), seconds=0.2, fewest_rounds=1).rounds
    return min(rounds, key=lambda name: min(rounds[name]))


def take_turns(
    contenders: SelfTimed, count: int, leaving: Callable[[Race], Iterable[str]] = lambda _: ()
) -> Race:
    """Forwards and backwards by turns, so that a steady drift favours nobody.

    `leaving` names those that drop out after the first round.
    """
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(count):
        for name in reversed(rounds) if turn % 2 else rounds:
            time.sleep(_PAUSE_SECONDS)
            rounds[name].append(contenders[name]())
        if turn == 0:
            for name in list(leaving(Race(rounds))):
                del rounds[name]
    return Race(rounds)
