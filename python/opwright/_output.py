"""The files and folders that commands write.

However a run ends, its output is the old one or the new one. No input is replaced, and a replaced
file hands its mode and owner on to its successor.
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
    """Errors name the output, and not its place in a scratch folder."""
    try:
        yield
    except _scratch.BusyError:
        raise ValueError(f"cannot write {path}: another run is writing it") from None
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def new_file(
    path: Path, inputs: Iterable[Path], kind: str, is_of_kind: Callable[[Path], bool], force: bool
) -> Iterator[Path]:
    """A place to write a file, which then takes that of `path`, or of what that links to.

    Without `force` it replaces only an empty file, or one of the command's own kind.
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
            _scratch.sweep(target.parent)
            check()
            new = stack.enter_context(_scratch.made_in(target.parent)) / "new"
        yield new
        with writing(path):
            check()
            _prepare(new, target)
            new.replace(target)


@contextlib.contextmanager
def new_folder(
    path: Path, inputs: Iterable[Path], outdated: Callable[[], set[str]]
) -> Iterator[Path]:
    """A folder to fill, whose files then go into `path`.

    If that holds anything, `outdated` refuses it or names the files that go, including those that
    get a successor. It is asked before the work and again after it.
    """
    target = Path(os.path.realpath(path))

    def check() -> set[str]:
        # An empty ext4 volume has a lost+found.
        is_empty = all(
            n.startswith(_scratch.PREFIX) or n == "lost+found" for n in os.listdir(target)
        )
        names = set() if is_empty else outdated()
        entries = {_entry(target / name) for name in names}
        for source in inputs:
            if entries.intersection(map(_entry, _link_chain(source))):
                raise ValueError(f"writing {path} would replace the input {source}")
        return names

    with contextlib.ExitStack() as stack:
        with writing(path):
            nearest = next(place for place in (target, *target.parents) if place.exists())
            if not nearest.is_dir():
                raise NotADirectoryError(f"{nearest} is not a folder")
            for place in (nearest, *nearest.parents):  # each may have been the nearest once
                _scratch.sweep(place)
            if nearest == target:
                scratch = target / _SCRATCH_INSIDE
                stack.enter_context(
                    _scratch.held(scratch, functools.partial(_switch.settle, scratch))
                )
                check()
            else:
                scratch = stack.enter_context(_scratch.made_in(nearest))
            (new := scratch / "new").mkdir()
        yield new
        with writing(path):
            for name in _switch.files_in(new):
                _prepare(new / name, target / name)
            _flush(new)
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


def _entry(path: Path) -> tuple[int, int, int]:
    """A file in a folder, by whichever path it is reached. A hard link elsewhere is another."""
    file = path.lstat()
    return file.st_dev, file.st_ino, path.parent.stat().st_ino


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _prepare(new: Path, old: Path) -> None:
    """Puts `new` on the disk, with the permissions of the file that it will replace."""
    _flush(new)
    if old.is_file():
        # Only root may give a file away, and some file systems have neither owners nor modes.
        for owner in (-1, old.stat().st_gid), (old.stat().st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(new, *owner)
        with contextlib.suppress(OSError):
            shutil.copystat(old, new)  # unlike copymode, with access control lists
            os.utime(new)
