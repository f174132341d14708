"""Replacing several files of a folder in one step.

The folder itself cannot be exchanged for another: it may be a mount point or a shell's working
directory, and it may hold other files. So all names lead through one link, which is replaced:

    folder/NAME  ->  scratch/shown/NAME        scratch/shown  ->  old, then new

1. Each old file gets a hard link in scratch/old, and is replaced by a link as above. A name
   that only the other version has is a dangling link, which reads as absent.
2. `shown` is pointed at scratch/new. This is the one step.
3. `finish` replaces each link by the file that it leads to.

At every moment the folder reads as all old or all new. Step 3 also undoes an unfinished step 1, and
may be repeated, so it is all that an interrupted run needs.

On a file system without links, such as exFAT, step 1 moves the old files away and step 2 renames
`new` to `shown`. A killed run then leaves files missing until `finish`, but never a mixture.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

# The files without which a checkpoint or a dump does not open. They leave first and arrive last.
_KEY_FILES = "config.json", "op.npy"


def files_in(folder: Path) -> set[str]:
    """At any depth, by their relative names. Links are not followed."""
    return {
        str(path.relative_to(folder))
        for path in folder.rglob("*")
        if path.is_symlink() or not path.is_dir()
    }


def switch(scratch: Path, outdated: Iterable[str]) -> None:
    """The files in scratch/new go into the folder that holds `scratch`, and `outdated` leave it."""
    folder, old, new, shown = scratch.parent, scratch / "old", scratch / "new", scratch / "shown"
    names = files_in(new).union(outdated)
    for name in names:
        _check_place(folder, name)
    old.mkdir()
    with contextlib.suppress(OSError):
        shown.symlink_to("old")
        shutil.copymode(folder, scratch)  # all who read the folder must get through the links
    has_links = shown.is_symlink()
    for name in sorted(names, key=lambda name: (name not in _KEY_FILES, name)):
        path = folder / name
        if os.path.lexists(path):
            (old / name).parent.mkdir(parents=True, exist_ok=True)
            if not (has_links and _try_link(path, old / name)):
                path.rename(old / name)
        if has_links:
            path.parent.mkdir(parents=True, exist_ok=True)
            _replace_with_link(path, _link_target(scratch, name), scratch)
    if has_links:
        _replace_with_link(shown, "new", scratch)
    else:
        new.rename(shown)
    finish(scratch)


def finish(scratch: Path) -> None:
    """Ends a switch on the version that `shown` leads to. Files written by others since stay."""
    folder, old, shown = scratch.parent, scratch / "old", scratch / "shown"
    if not old.is_dir():
        return
    version = shown if shown.exists() else old
    names = files_in(old) | files_in(scratch / "new") | files_in(version)
    for name in sorted(names, key=lambda name: (name in _KEY_FILES, name)):
        path = folder / name
        is_our_link = path.is_symlink() and os.readlink(path) == _link_target(scratch, name)
        if os.path.lexists(version / name) and (is_our_link or not os.path.lexists(path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            (version / name).replace(path)
        elif is_our_link:
            path.unlink()
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()  # if that was its last file
    old.rename(scratch / "settled")


def _check_place(folder: Path, name: str) -> None:
    """Nothing is written through a link to a folder, and no folder gives way to a file."""
    if (folder / name).is_dir():
        raise IsADirectoryError(f"{name} in it is a folder")
    for parent in Path(name).parents[:-1]:
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            raise NotADirectoryError(f"{parent} in it is a file or a link, and must be a folder")


def _try_link(path: Path, second: Path) -> bool:
    """Returns whether it worked. Linux refuses hard links to other users' files."""
    try:
        if path.is_symlink():  # a relative link would lead elsewhere from there
            second.symlink_to(path.parent / os.readlink(path))
        else:
            second.hardlink_to(path)
    except OSError:
        return False
    return True


def _link_target(scratch: Path, name: str) -> str:
    return "../" * name.count("/") + f"{scratch.name}/shown/{name}"


def _replace_with_link(path: Path, target: str, scratch: Path) -> None:
    (scratch / "link").symlink_to(target)
    (scratch / "link").replace(path)
