"""Finding the cases, and compiling their peers."""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import os
import pkgutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import bench.cuda
from bench.cuda.case import Case


def cases_with(words: list[str]) -> list[Case]:
    names = [module.name for module in pkgutil.iter_modules(bench.cuda.__path__)]
    modules = [importlib.import_module(f"bench.cuda.{n}") for n in names if n != "__main__"]
    cases = [case for module in modules for case in getattr(module, "CASES", ())]
    return [c for c in cases if not words or any(word in f"{c.op} {c.shape}" for word in words)]


def compiled(case: Case, mode: str) -> Callable[..., Any]:
    torch.compiler.reset()  # or cases that share a function would reach the limit on recompiling
    return torch.compile(case.peer, fullgraph=True, dynamic=False, mode=mode)


def _precompile(words: list[str], index: int) -> None:
    case = cases_with(words)[index]
    compiled(case, "default")(*case.make())


def fill_compiler_cache(words: list[str]) -> None:
    """Compiling takes far longer than timing, so it is done for all cases at once."""
    # What the workers tune while they share the GPU must not be kept.
    os.environ.update(TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE="0", TORCHINDUCTOR_COMPILE_THREADS="1")
    workers = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] >> 32) or 1
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(functools.partial(_precompile, words), range(len(cases_with(words)))))
