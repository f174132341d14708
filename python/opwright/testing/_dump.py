"""Dumps as safetensors files, .npz files, folders of .npy and mappings. Opening reads no tensor."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from opwright import _host, _output, _schema
from opwright.testing._arrays import Array, Spec, as_array, dtype_named, spec_of

Source = str | os.PathLike[str] | Mapping[str, Any]

_MAX_TEXT_BYTES = 1 << 20
_Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class Stored:
    spec: Spec
    read: Callable[[], Array]


@dataclass
class Dump:
    name: str
    metadata: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, Stored] = field(default_factory=dict)


@contextlib.contextmanager
def _decoding(what: str) -> Iterator[None]:
    """zipfile, zlib, NumPy and safetensors have a dozen exceptions for a bad file."""
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(f"{what} is cut off or damaged ({error})") from None


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise ValueError("safetensors files need `pip install 'opwright[verify]'`") from None
    return safetensors


# ---- Reading ----


def open_dump(source: Source) -> Dump:
    if isinstance(source, Mapping):
        return _of_mapping(source)
    if not os.fspath(source):
        raise ValueError("the name of a dump is empty")
    path = Path(source)
    dump = Dump(os.fspath(source))
    if path.is_dir():
        _add_folder(dump, path)
    elif not path.is_file():
        raise ValueError("this is no regular file" if path.exists() else "no such file or folder")
    else:
        with path.open("rb") as file:
            start = file.read(6)
        if start == npy.MAGIC_PREFIX:
            raise ValueError("this is one array; give the folder that holds all .npy files")
        (_add_npz if start[:4] in (b"PK\3\4", b"PK\5\6") else _add_safetensors)(dump, path)
    return dump


def _add_safetensors(dump: Dump, path: Path) -> None:
    safe_open = _safetensors().safe_open

    def read(key: str, dtype: str) -> Array:
        _host.numpy_dtype(dtype)  # imports ml_dtypes, which registers bfloat16 with NumPy
        with _decoding(f"`{key}`"), safe_open(path, "np") as file:
            array: Array = file.get_tensor(key)
        return array

    with (
        _decoding("the file is neither .npz nor safetensors, or it"),
        safe_open(path, "np") as file,
    ):
        dump.metadata.update(sorted((file.metadata() or {}).items()))
        for key in file.keys():  # noqa: SIM118
            part = file.get_slice(key)
            spec = Spec(dtype_named(part.get_dtype()), tuple(part.get_shape()))
            dump.tensors[key] = Stored(spec, functools.partial(read, key, spec.dtype))


def _add_npz(dump: Dump, path: Path) -> None:
    @contextlib.contextmanager
    def member(name: str) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(name) as file:
            yield file

    with _decoding("the .npz file"), zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
    for entry in entries:
        if not entry.filename.endswith(".npy"):
            raise ValueError(
                f"`{entry.filename}` is no .npy array; pickles, as from torch.save, are never read"
            )
        _add_npy(dump, entry.filename, functools.partial(member, entry.filename), entry.file_size)


def files_of(source: str) -> list[Path]:
    path = Path(source)
    return _arrays_in(path) if os.path.isdir(path) else [path]


def _arrays_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("[!.]*.npy")) if path.is_file()]


def _add_folder(dump: Dump, folder: Path) -> None:
    paths = _arrays_in(folder)
    if not paths:
        raise ValueError("the folder holds no .npy file")
    for path in paths:
        _add_npy(dump, path.name, functools.partial(io.FileIO, path), path.stat().st_size)


def _add_npy(dump: Dump, filename: str, opener: _Opener, length: int) -> None:
    key = filename.removesuffix(".npy")
    with _decoding(f"`{key}`"), opener() as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = header(file)
        missing = math.prod(shape) * dtype.itemsize - (length - file.tell())
    if dtype.hasobject:
        raise ValueError(f"`{key}` is a pickle, and those are never read; store JSON text instead")
    if missing > 0 or min(shape, default=0) < 0:
        raise ValueError(f"`{key}` is cut off or damaged: its data does not fill {list(shape)}")
    if key in dump.tensors:
        raise ValueError(f"`{key}` is there twice")
    is_bfloat16 = dtype == np.dtype("V2")  # what np.save makes of it

    def read() -> Array:
        with _decoding(f"`{key}`"), opener() as file:
            array = npy.read_array(file, allow_pickle=False)
        return array.view(_host.numpy_dtype("bfloat16")) if is_bfloat16 else _native_order(array)

    if dtype.kind in "US" and math.prod(shape) == 1 and dtype.itemsize <= _MAX_TEXT_BYTES:
        text = read().item()
        dump.metadata[key] = text if isinstance(text, str) else text.decode(errors="replace")
    else:
        dump.tensors[key] = Stored(Spec("bfloat16" if is_bfloat16 else dtype.name, shape), read)


def _native_order(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _of_mapping(values: Mapping[str, Any]) -> Dump:
    dump = Dump("arrays")
    for key, value in values.items():
        if isinstance(value, str):
            dump.metadata[key] = value
        elif isinstance(value, Mapping):
            dump.metadata[key] = json.dumps(dict(value), default=str)
        elif value is not None:
            array = as_array(value)
            dump.tensors[key] = Stored(spec_of(array), functools.partial(_native_order, array))
    return dump


# ---- Writing ----


@contextlib.contextmanager
def writer(
    target: str, inputs: list[Path], force: bool
) -> Iterator[Callable[[dict[str, str], dict[str, Array]], None]]:
    """The name decides: a folder if it is one or ends with a slash, .npz, or else safetensors.

    An output that cannot be written is refused on entry, before the work that would fill it.
    """
    path = Path(target)
    if path.suffix == ".npy":
        raise ValueError(f"cannot write {path}: a dump has several arrays; name a folder, as out/")

    def old_arrays() -> set[str]:
        if not force:
            raise ValueError(f"{path} is not empty; --force replaces the .npy files in it")
        return {file.name for file in _arrays_in(path)}

    if target.endswith(os.sep) or path.is_dir():
        if not Path(os.path.realpath(path)).parent.is_dir():
            raise ValueError(f"cannot write {path}: its folder does not exist")
        save, output = _save_folder, _output.new_folder(path, inputs, old_arrays)
    else:
        save = _save_npz if path.suffix == ".npz" else _save_safetensors
        output = _output.new_file(path, inputs, "dump", _is_dump, force)

    def write(metadata: dict[str, str], tensors: dict[str, Array]) -> None:
        with _output.writing(path):
            save(place, metadata, {key: np.asarray(a, order="C") for key, a in tensors.items()})

    with output as place:
        yield write


def _is_dump(path: Path) -> bool:
    """A model's weights or a user's arrays have the same formats, but name no op."""
    try:
        _schema.find(open_dump(path).metadata.get("op", ""))
    except ValueError:
        return False
    return True


def _save_safetensors(path: Path, metadata: dict[str, str], tensors: dict[str, Array]) -> None:
    library = _safetensors()
    path.touch()
    mode = path.stat().st_mode  # the library would make the file private
    try:
        library.numpy.save_file(tensors, path, metadata)
    except library.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)


def _save_npz(path: Path, metadata: dict[str, str], tensors: dict[str, Array]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for key, value in (metadata | tensors).items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                np.save(file, value, allow_pickle=False)


def _save_folder(path: Path, metadata: dict[str, str], tensors: dict[str, Array]) -> None:
    for key, value in (metadata | tensors).items():
        np.save(path / f"{key}.npy", value, allow_pickle=False)
