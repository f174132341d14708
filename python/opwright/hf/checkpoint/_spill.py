"""Keeps the quantized layers of a model in scratch files until they are saved."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from opwright._torch.private import buffers_of, parameters_of
from opwright.hf._deferred import Deferred
from opwright.hf.checkpoint import _format
from opwright.nn._codes import plain


def slots_of(modules: Iterable[Module]) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """The modules' own parameters and buffers, each with its table and its name in that."""
    for module in modules:
        for table in parameters_of(module), buffers_of(module):
            yield from ((table, name, t) for name, t in table.items() if t is not None)


class Spill:
    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0
        self._files: dict[Tensor, Path] = {}

    def take(self, model: Module) -> None:
        """Replaces the codes and scales that are in memory by deferred tensors."""
        for table, name, tensor in slots_of(filter(_format.is_quantized, model.modules())):
            is_bias = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
            if not is_bias and not isinstance(tensor, Deferred):
                table[name] = self._write(plain(tensor))

    def _write(self, tensor: Tensor) -> Deferred:
        self._count += 1
        path, storage = self._folder / f"{self._count}.raw", tensor.untyped_storage()
        path.write_bytes(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        deferred = Deferred.of(tensor, partial(_map, path, tensor.dtype, layout))
        self._files[deferred] = path
        return deferred

    @contextmanager
    def last_use(self, modules: Iterable[Module]) -> Iterator[None]:
        """All tensors of these modules are in memory meanwhile. Their scratch files go."""
        values: dict[Tensor, Tensor] = {}
        with ExitStack() as stack:
            for table, name, tensor in slots_of(modules):
                if isinstance(tensor, Deferred):
                    if tensor not in values:
                        values[tensor] = tensor.read()
                    stack.callback(table.__setitem__, name, tensor)
                    table[name] = values[tensor]
            yield
        for tensor in values.keys() & self._files.keys():
            self._files.pop(tensor).unlink()


def _map(path: Path, dtype: torch.dtype, layout: Any) -> Tensor:
    size = path.stat().st_size // dtype.itemsize
    return torch.from_file(str(path), shared=False, size=size, dtype=dtype).as_strided(*layout)
