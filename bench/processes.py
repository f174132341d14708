"""Peers and their tools, in processes of their own."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Concatenate, Generic, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Served = TypeVar("_Served")


def quietly(*command: str | Path, **environment: str) -> None:
    """Shows its output only if it fails."""
    output, errors = subprocess.PIPE, subprocess.STDOUT
    run = subprocess.run(command, env=os.environ | environment, stdout=output, stderr=errors)
    if run.returncode:
        sys.stderr.buffer.write(run.stdout)
        run.check_returncode()


def _serve(pipe: Connection, make: Callable[[], object]) -> None:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        served = make()
        while True:
            method, args, kwargs = pipe.recv()
            pipe.send(method(served, *args, **kwargs))


class Peer(Generic[_Served]):
    """Calls the methods of an object in another process, which sleeps between calls."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def __call__(
        self, method: Callable[Concatenate[_Served, _P], _R], *args: _P.args, **kwargs: _P.kwargs
    ) -> _R:
        try:
            self._pipe.send((method, args, kwargs))
            result: _R = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError("a peer's process has ended; its error is above") from None
        return result


@contextlib.contextmanager
def apart(
    make: Callable[_P, _Served], *args: _P.args, **kwargs: _P.kwargs
) -> Iterator[Peer[_Served]]:
    """Makes the object in a fresh process."""
    fresh = multiprocessing.get_context("spawn")
    here, there = fresh.Pipe()
    process = fresh.Process(target=_serve, args=(there, partial(make, *args, **kwargs)))
    process.start()
    there.close()
    try:
        yield Peer(here)
    finally:
        process.kill()
        process.join()
        here.close()
