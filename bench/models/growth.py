"""How resident memory grows during `generate`."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from bench import generating
from bench.models.speed import LONG, SHORT
from bench.models.subject import Subject
from bench.selection import OfModels
from bench.table import Cell, Table


def _resident_bytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _growth(part: OfModels, threads: int) -> list[tuple[Cell, ...]]:
    """Needs a fresh process, where no freed memory can take up the growth unseen."""
    torch.set_num_threads(threads)
    subject = Subject(part.models[0], part)
    model, ids = subject.ours(part.schemes[0]), subject.text(1, SHORT)
    generating.generate(model, ids, 4)  # records the programs
    ctypes.CDLL(None).malloc_trim(0)
    sizes = generating.at_each_token(_resident_bytes, model, ids, 1 + LONG)
    rows: list[tuple[Cell, ...]] = []
    for count in range(LONG // 4, LONG + 1, LONG // 4):
        figures = sizes[count], sizes[count] - sizes[0], generating.cache_bytes(model.config, count)
        rows.append((subject.label, str(count), *(size / 1e6 for size in figures)))
    return rows


def measure(part: OfModels) -> Table:
    columns = "model", "new tokens", "resident MB", "growth MB", "the cache's growth MB"
    table = Table("models-memory", "Memory during one call of `generate`", *columns)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for row in process.submit(_growth, part, torch.get_num_threads()).result():
            table.add(*row)
    return table
