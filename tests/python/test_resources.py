"""Calls keep nothing, and absurd sizes cost nothing."""

import ctypes
import gc
import sys

import torch

import samples
from opwright._schema import OPS
from support import run_python, to_numpy

CALLS = 100_000


class _MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t),
                ("between", ctypes.c_size_t * 2), ("in_use", ctypes.c_size_t),
                ("after", ctypes.c_size_t * 2)]  # fmt: skip


def _held():
    """The bytes that malloc has handed out, and Python's own blocks."""
    gc.collect()
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = _MallocInfo
    info = ask()
    return info.in_use + info.mapped, sys.getallocatedblocks()


def _calls_of(op):
    """The op on tensors and on arrays, and one call that it refuses."""
    function = samples.call_of(op.name)
    for arguments in samples.of(op.name):
        tensors = [a.detach() if torch.is_tensor(a) else a for a in arguments]
        yield function, tensors
        yield function, [to_numpy(a) if torch.is_tensor(a) else a for a in tensors]
        yield function, [tensors[0].to(torch.complex64), *tensors[1:]]


def test_memory_and_reference_counts_do_not_grow():
    calls = [call for op in OPS for call in _calls_of(op)]
    watched = [item for _, given in calls for item in given if hasattr(item, "shape")]

    def repeat(rounds):
        for _ in range(rounds):
            refused = 0
            for function, given in calls:
                try:
                    function(*given)
                except TypeError:
                    refused += 1
            assert refused == len(calls) // 3

    rounds = CALLS // len(calls) + 1
    repeat(20)
    counts, (memory, blocks) = list(map(sys.getrefcount, watched)), _held()
    repeat(rounds)
    later_memory, later_blocks = _held()
    assert list(map(sys.getrefcount, watched)) == counts
    # One call that kept malloc's least block, or one object, would exceed these.
    assert later_memory - memory < 32 * rounds
    assert later_blocks - blocks < rounds


def test_absurd_results_are_refused_under_a_memory_cap():
    run_python("""
        import resource, numpy as np, pytest, opwright as opw
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**26,) * 2)
        one, side = np.ones(1, np.float32), 2**20
        a = np.broadcast_to(np.int8(1), (side, 4))
        scale = np.broadcast_to(one, side)
        for call in (
            lambda: opw.prelu(np.broadcast_to(one, (side, side)), one),
            lambda: opw.quant_matmul(a, a.T, scale, scale),
            lambda: opw.number_count(np.zeros(1, np.int64), 2**24),
        ):
            with pytest.raises(MemoryError):
                call()
        with pytest.raises(ValueError, match="bytes"):
            opw.prelu(np.broadcast_to(one, (side,) * 3), one)
        assert opw.prelu(-one, one) == -1
    """)
