"""Timing ports in turn, so that a busy spell of the machine slows all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

from opwright.testing._call import Call
from opwright.testing._sweep.port import Invocation, Port, grad_mode

_ROUNDS = 7
_ROUND_SECONDS = 0.01  # a round has so many calls, since waiting for a device has a cost of its own
_MOST_SECONDS = 1.5  # a slow port gets fewer rounds, down to one


class _Timer:
    def __init__(self, port: Port, call: Call, layout: str, *, training: bool) -> None:
        self._port, self._training = port, training
        self._invocation = Invocation(port, call, layout, training=training)
        warm_up = self._seconds_of(1)
        if warm_up < _MOST_SECONDS:  # the first call may have compiled the kernel
            warm_up = self._seconds_of(1)
        self._calls = max(1, min(int(_ROUND_SECONDS / max(warm_up, 1e-9)), 1000))
        self.seconds: list[float] = []

    def _seconds_of(self, calls: int) -> float:
        with grad_mode(self._port, training=self._training):
            self._port.device.synchronize()
            start = time.perf_counter()
            self._invocation.repeat(calls)
            self._port.device.synchronize()
            return (time.perf_counter() - start) / calls

    def take_a_round(self) -> None:
        if sum(self.seconds) * self._calls < _MOST_SECONDS:
            self.seconds.append(self._seconds_of(self._calls))


class PortFailedError(Exception):
    """The port at `index` raised `cause` while it was timed."""

    def __init__(self, index: int, cause: BaseException) -> None:
        self.index, self.cause = index, cause


def median_seconds(
    ports: Sequence[Port], call: Call, layout: str, *, training: bool
) -> list[float]:
    timers: list[_Timer] = []
    for _ in range(_ROUNDS):
        for index, port in enumerate(ports):
            try:
                if index == len(timers):
                    timers.append(_Timer(port, call, layout, training=training))
                timers[index].take_a_round()
            except (Exception, SystemExit) as error:
                raise PortFailedError(index, error) from error
    return [statistics.median(timer.seconds) for timer in timers]
