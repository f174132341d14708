"""No command destroys what it was not asked to. Each test walks every kind of output."""

import errno
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from dumps import cli, refused
from hf_models import tiny
from opwright._cli import main

CHANGES = "mkdir", "rmdir", "rename", "replace", "link", "symlink", "unlink", "fsync"


@dataclass
class Writer:
    command: str  # {} is the source, OLD or NEW
    output: str
    input: str | None = None  # a file that the command reads for the source NEW

    def words(self, source, output=None):
        return [*self.command.format(source).split(), output or self.output]

    def write(self, source, output=None, expect=0):
        return cli(*self.words(source, output), "--force", expect=expect)

    @property
    def is_folder(self):
        return self.output.endswith("/")


WRITERS = {
    "case to safetensors": Writer("case prelu 2x3 --seed={} -o", "out/dump"),
    "case to npz": Writer("case prelu 2x3 --seed={} -o", "out/dump.npz"),
    "case to a folder": Writer("case prelu 2x3 --seed={} -o", "out/dump/"),
    "run to a file": Writer("run {}.npz -o", "out/dump.npz", "2.npz"),
    "run of a folder": Writer("run {}.dump -o", "out/dump.npz", "2.dump/in.x.npy"),
    "run to a folder": Writer("run {}.dump -o", "out/dump/", "2.dump/in.x.npy"),
    "verify": Writer("verify {}.npz --html", "out/page.html", "2.npz"),
    "verify against": Writer(
        "verify {0}.npz --against {0}.dump --html", "out/page", "2.dump/op.npy"
    ),
    "quantize": Writer("quantize {}.model", "out/int8/", "2.model/model.safetensors"),
}
OLD, NEW = 1, 2


def walk(keep=lambda writer: True):
    chosen = {name: writer for name, writer in WRITERS.items() if keep(writer)}
    return pytest.mark.parametrize("writer", chosen.values(), ids=chosen)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The old and the new source share some of their outputs' file names, but not all."""
    folder = tmp_path_factory.mktemp("sources")
    for source, op, extra in (OLD, "prelu", "chat_template.jinja"), (NEW, "rmsnorm_gated", "1/a"):
        cli("case", op, "--forward-only", "-o", case := tmp_path_factory.mktemp("case") / "a.npz")
        cli("run", case, "-o", folder / f"{source}.npz")
        cli("run", case, "-o", f"{folder}/{source}.dump/")
        tiny("llama", num_hidden_layers=source).save_pretrained(folder / f"{source}.model")
        (path := folder / f"{source}.model" / extra).parent.mkdir(exist_ok=True)
        path.write_text(extra)
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(sources, tmp_path, monkeypatch):
    shutil.copytree(sources, tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")
    os.mkdir("out")


def as_read(folder="out"):
    """What a reader finds. Neither safetensors nor zipfile writes the same bytes twice."""
    found = {}
    for path in Path(folder).rglob("*"):
        if path.is_file() and ".opwright" not in str(path):
            if path.suffix == ".npz":
                with np.load(path) as arrays:
                    content = {name: array.tobytes() for name, array in arrays.items()}
            else:
                content = sorted(path.read_bytes()) if path.name == "dump" else path.read_bytes()
            found[str(path.relative_to(folder))] = content
    return found


def entries(folder="out"):
    return {str(path.relative_to(folder)): path.is_symlink() for path in Path(folder).rglob("*")}


def everything():
    return entries("."), {p: p.read_bytes() for p in Path().rglob("*") if p.is_file()}


def after_each_change(patch, action):
    """Calls `action` after each call that changes the file system, but for its own."""
    busy = []

    def watched(function):
        def call(*arguments, **options):
            result = function(*arguments, **options)
            if not busy:
                busy.append(True)
                try:
                    action()
                finally:
                    busy.clear()
            return result

        return call

    for name in CHANGES:
        patch.setattr(os, name, watched(getattr(os, name)))


def failing(code):
    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return call


def old_and_new(writer, is_there):
    """Leaves the old state in out/, and returns both as they read and as they are listed."""
    states = []
    for sources in [OLD] * is_there + [NEW], [OLD] * is_there:
        shutil.rmtree("out")
        os.mkdir("out")
        for source in sources:
            writer.write(source)
        states.append((as_read(), entries()))
    assert states[0][0] != states[1][0]
    return states[::-1]


def states_of_a_run(writer, monkeypatch):
    """Copies of out/ as SIGKILL would leave it at each moment: nobody holds their locks."""
    copies, seen = [], []

    def copy():
        if (state := (as_read(), entries())) not in seen:
            seen.append(state)
            copies.append(shutil.copytree("out", f"killed/{len(copies)}", symlinks=True))

    with monkeypatch.context() as patch:
        after_each_change(patch, copy)
        writer.write(NEW)
    assert len(copies) > 3
    return copies


def next_run_in(writer, folder):
    """For a folder that is not empty the run is refused, which must not keep it from tidying."""
    output = writer.output.replace("out", folder, 1)
    is_refused = writer.is_folder and os.path.exists(output)
    cli(*writer.words(NEW, output), expect=2 if is_refused else 0)


@walk(lambda writer: writer.input)
@pytest.mark.parametrize("way", ["the same name", "output links to input", "input links to output"])
def test_an_input_is_never_replaced(writer, way):
    source, output = Path(writer.input), Path(writer.output)
    if way == "the same name":
        output = source.parent if writer.is_folder else source
    elif way == "output links to input":
        output.symlink_to((source.parent if writer.is_folder else source).resolve())
    else:
        place = output / source.name if writer.is_folder else output
        place.parent.mkdir(exist_ok=True)
        source.rename(place)
        Path("hop").symlink_to(place)
        source.symlink_to(Path("hop").absolute())
    before = everything()
    line = writer.write(NEW, str(output), expect=2).err
    assert any(words in line for words in ("the input", "own folder", "several arrays"))
    assert everything() == before


@walk(lambda writer: not writer.is_folder)
@pytest.mark.parametrize("kind", ["text", "page", "weights", "arrays"])
def test_a_file_of_another_kind_is_replaced_only_with_force(writer, kind):
    path = Path(writer.output)
    if kind == "weights":
        save_file({"weight": np.ones(3)}, path)
    elif kind == "arrays":
        with path.open("wb") as file:
            np.savez(file, x=np.ones(3))
    else:
        path.write_text("<!doctype html><title>Mine</title>" if kind == "page" else "notes")
    before = everything()
    assert "--force" in refused(*writer.words(NEW))
    assert everything() == before
    writer.write(OLD)
    cli(*writer.words(NEW))  # over its own kind
    path.write_bytes(b"")  # as from mktemp
    cli(*writer.words(NEW))


@walk(lambda writer: writer.is_folder)
def test_a_folder_stays_the_same_folder_and_keeps_other_files(writer):
    new, _ = old_and_new(writer, is_there=True)[1]
    folder = Path(writer.output).absolute()
    (folder / "notes.txt").write_text("mine")
    before = everything()
    assert "--force" in refused(*writer.words(NEW))
    assert everything() == before
    inode = folder.stat().st_ino  # as a mount point or a working directory must
    writer.write(NEW)
    assert folder.stat().st_ino == inode
    assert as_read() == new | {f"{folder.name}/notes.txt": b"mine"}


@walk()
def test_modes_and_links_are_kept(writer):
    os.umask(umask := os.umask(0))
    writer.write(NEW)
    paths = [path for path in Path("out").rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o666 & ~umask}
    for path in paths:
        path.chmod(0o600)
    Path("link").symlink_to(writer.output)
    writer.write(NEW, "link")
    assert Path("link").is_symlink()
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}


@walk()
@pytest.mark.parametrize("is_there", [False, True])
def test_a_killed_run_leaves_old_or_new_and_the_next_one_tidies(writer, is_there, monkeypatch):
    states = old_and_new(writer, is_there)
    for folder in states_of_a_run(writer, monkeypatch):
        assert as_read(folder) in [content for content, _ in states]
        next_run_in(writer, folder)
        assert (as_read(folder), entries(folder)) in states


@walk(lambda writer: writer.is_folder)
def test_a_file_system_without_links_never_mixes_old_and_new(writer, monkeypatch):
    states = old_and_new(writer, is_there=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", failing(errno.EPERM))
        patch.setattr(os, "symlink", failing(errno.EPERM))
        copies = states_of_a_run(writer, monkeypatch)
    assert (as_read(), entries()) == states[1]
    for folder in copies:
        opens = any(name.endswith(("/config.json", "/op.npy")) for name in as_read(folder))
        assert not opens or as_read(folder) in [content for content, _ in states]
        next_run_in(writer, folder)
        assert (as_read(folder), entries(folder)) in states


@walk(lambda writer: writer.command.startswith(("run", "verify {}", "quantize")))
def test_an_interrupted_run_leaves_old_or_new(writer, monkeypatch):
    states = old_and_new(writer, is_there=True)
    shutil.copytree("out", "old")
    for moment in itertools.count(1, 3):
        calls = []

        def interrupt(calls=calls, moment=moment):
            calls.append(None)
            if len(calls) == moment:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            after_each_change(patch, interrupt)
            status = main([*writer.words(NEW), "--force"])
        if len(calls) < moment:
            break
        assert status == 130
        assert as_read() in [content for content, _ in states]
        assert not any(is_link for name, is_link in entries().items() if ".opwright" not in name)
        shutil.rmtree("out")
        shutil.copytree("old", "out")
    assert (as_read(), entries()) == states[1]


@walk()
def test_a_full_disk_changes_nothing(writer, monkeypatch):
    writer.write(OLD)
    before = everything()
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    assert "No space left" in writer.write(NEW, expect=2).err
    assert everything() == before


@walk()
@pytest.mark.parametrize("is_there", [False, True])
def test_a_second_run_does_not_disturb_the_first(writer, is_there, monkeypatch):
    """Of two runs into one folder, one is refused. Of two into one file, the later end wins."""
    states, fsync, statuses = old_and_new(writer, is_there), os.fsync, []

    def run_the_second(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        statuses.append(main([*writer.words(OLD), "--force"]))

    monkeypatch.setattr(os, "fsync", run_the_second)
    statuses.append(main([*writer.words(NEW), "--force"]))
    assert statuses == ([0, 0] if not writer.is_folder else [2, 0] if is_there else [0, 2])
    result = as_read(), entries()
    assert result == (old_and_new(writer, is_there=True)[0] if statuses[1] else states[1])


def test_a_file_system_without_locks_is_written_but_not_swept(monkeypatch):
    os.mkdir(other := f"out/.opwright-{'0' * 16}")
    monkeypatch.setattr("fcntl.flock", failing(errno.ENOSYS))
    WRITERS["case to npz"].write(NEW)
    assert os.path.isdir(other)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_real_signals(number):
    code = f"""
        import os, sys
        from opwright._cli import main
        os.fsync = lambda _: os.kill(os.getpid(), {int(number)})
        main(sys.argv[1:])
    """
    writer = WRITERS["case to a folder"]
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code), *writer.words(NEW)])
    is_caught = number == signal.SIGTERM
    assert done.returncode == (128 + number if is_caught else -number)
    assert len(os.listdir("out")) == (0 if is_caught else 1)
    os.mkdir(writer.output)
    cli(*writer.words(NEW))
    assert os.listdir("out") == ["dump"]
