"""Hidden folders in which a command writes before it touches its output.

A run holds a lock on a file in its scratch folder. The system drops the lock however the run ends,
so a folder whose lock is free was left by a killed run, and the next run removes it.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

PREFIX = ".opwright-"
_RANDOM_NAME = PREFIX + "[0-9a-f]" * 16
_LOCK = "lock"


class BusyError(Exception):
    """Another run holds the scratch folder."""


@contextlib.contextmanager
def locked(scratch: Path, recover: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Makes or takes over `scratch`, and removes it at the end.

    `recover` moves out what must not be lost. It runs each time before the folder is emptied.
    """
    with _exiting_on_signals():
        scratch.mkdir(mode=0o700, exist_ok=True)
        lock = _lock(scratch)
        try:
            recover()
            _empty(scratch)
            try:
                yield
            finally:
                recover()
                _empty(scratch)
                (scratch / _LOCK).unlink()
        finally:
            os.close(lock)
            with contextlib.suppress(OSError):  # the next run may be in it already
                scratch.rmdir()


@contextlib.contextmanager
def temporary_in(folder: Path) -> Iterator[Path]:
    """A scratch folder with a random name."""
    with contextlib.ExitStack() as stack:
        while True:
            scratch = folder / f"{PREFIX}{secrets.token_hex(8)}"
            with contextlib.suppress(BusyError):  # another run removed it before we locked it
                stack.enter_context(locked(scratch))
                break
        yield scratch


def remove_stale(folder: Path) -> None:
    """Removes the folders of `temporary_in` that killed runs have left."""
    for scratch in folder.glob(_RANDOM_NAME):
        with contextlib.suppress(BusyError, OSError):
            if scratch.lstat().st_uid == os.geteuid():
                os.close(_lock(scratch, required=True))  # no lock, no proof that it is stale
                with locked(scratch):
                    pass


def _lock(scratch: Path, required: bool = False) -> int:
    """Returns the lock's descriptor. A file system without locks is an error only if `required`."""
    if scratch.is_symlink():
        raise NotADirectoryError(f"{scratch} is a link")
    with contextlib.ExitStack() as on_failure:
        try:
            # A file that is open for writing, since NFS locks nothing else.
            lock = os.open(scratch / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            on_failure.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if required or error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            if not os.path.samestat(os.fstat(lock), os.stat(scratch / _LOCK)):
                raise BusyError
        except (BlockingIOError, FileNotFoundError):
            raise BusyError from None
        on_failure.pop_all()
    return lock


def _empty(scratch: Path) -> None:
    for path in scratch.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != _LOCK:
            path.unlink()


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP run the `finally` clauses, as Ctrl-C does."""
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if is_main and signal.getsignal(number) is signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        yield
