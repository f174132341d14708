"""Atomic writes of files and folders, for the package and the benchmarks.

However a run ends, its output is the old one or the new one. No input is replaced, and a replaced
file keeps its mode and owner.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from opwright import _scratch, _switch

# Runs that write into the same folder ask for the same scratch folder, so only one of them goes on.
_SCRATCH_INSIDE = f"{_scratch.PREFIX}writing"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns errors into a ValueError that names the output, and not its temporary path."""
    try:
        yield
    except _scratch.BusyError:
        raise ValueError(f"cannot write {path}: another run is writing it") from None
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def new_file(
    path: Path,
    inputs: Iterable[Path] = (),
    kind: str = "",
    is_of_kind: Callable[[Path], bool] = lambda _: True,
    force: bool = False,
) -> Iterator[Path]:
    """Yields a temporary path. On success, that file replaces `path`, or what `path` links to.

    Without `force` it replaces only an empty file, or one that `is_of_kind`.
    """
    target = Path(os.path.realpath(path))

    def check() -> None:
        if not path.exists():
            return
        if not path.is_file():
            raise ValueError(f"cannot write {path}: it exists, and is no regular file")
        for source in inputs:
            if source.exists() and source.samefile(path):
                raise ValueError(f"writing {path} would replace the input {source}")
        if not force and path.stat().st_size and not is_of_kind(path):
            raise ValueError(f"{path} is no {kind}, and writing would replace it; give --force")

    with contextlib.ExitStack() as stack:
        with writing(path):
            if not target.parent.is_dir():
                raise FileNotFoundError("its folder does not exist")
            _scratch.remove_stale(target.parent)
            check()
            new = stack.enter_context(_scratch.temporary_in(target.parent)) / "new"
        yield new
        with writing(path):
            check()
            _prepare(new, target)
            new.replace(target)


def write_text(path: Path, text: str) -> None:
    with new_file(path) as new, writing(path):
        new.write_text(text, "utf-8")


@contextlib.contextmanager
def new_folder(
    path: Path, inputs: Iterable[Path], outdated: Callable[[], set[str]]
) -> Iterator[Path]:
    """Yields a temporary folder. On success, its files move into `path`, all at once.

    If `path` is not empty, `outdated` raises or returns the names of the files to remove, including
    those that will be replaced. It is called before the work and again after it.
    """
    target = Path(os.path.realpath(path))

    def check() -> set[str]:
        # An empty ext4 volume has a lost+found.
        is_empty = all(
            n.startswith(_scratch.PREFIX) or n == "lost+found" for n in os.listdir(target)
        )
        names = set() if is_empty else outdated()
        entries = {_entry_id(target / name) for name in names}
        for source in inputs:
            if entries.intersection(map(_entry_id, _link_chain(source))):
                raise ValueError(f"writing {path} would replace the input {source}")
        return names

    with contextlib.ExitStack() as stack:
        with writing(path):
            nearest = next(place for place in (target, *target.parents) if place.exists())
            if not nearest.is_dir():
                raise NotADirectoryError(f"{nearest} is not a folder")
            for place in (nearest, *nearest.parents):  # a killed run may have used any of them
                _scratch.remove_stale(place)
            if nearest == target:
                scratch = target / _SCRATCH_INSIDE
                stack.enter_context(
                    _scratch.locked(scratch, functools.partial(_switch.finish, scratch))
                )
                check()
            else:
                scratch = stack.enter_context(_scratch.temporary_in(nearest))
            (new := scratch / "new").mkdir()
        yield new
        with writing(path):
            for name in _switch.files_in(new):
                _prepare(new / name, target / name)
            _fsync(new)
            if nearest == target:
                _switch.switch(scratch, check())
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                new.rename(target)  # fails if another run has filled it meanwhile


def _link_chain(path: Path) -> list[Path]:
    """`path`, and each link on the way to its file, and that file."""
    chain = [path] if path.is_file() else []
    while chain and chain[-1].is_symlink():
        chain.append(chain[-1].parent / os.readlink(chain[-1]))
    return chain


def _entry_id(path: Path) -> tuple[int, int, int]:
    """Identifies a directory entry under any path. A hard link in another folder differs."""
    file = path.lstat()
    return file.st_dev, file.st_ino, path.parent.stat().st_ino


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _prepare(new: Path, old: Path) -> None:
    """Syncs `new` to the disk, and gives it the permissions of the file that it will replace."""
    _fsync(new)
    if old.is_file():
        # Only root may give a file away, and some file systems have neither owners nor modes.
        for owner in (-1, old.stat().st_gid), (old.stat().st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(new, *owner)
        with contextlib.suppress(OSError):
            shutil.copystat(old, new)  # unlike copymode, with access control lists
            os.utime(new)
