"""The extension's cache of plans: a repeated call reuses its plan, and no other call does."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import opwright as opw
import samples
from opwright import _native, reference
from opwright._schema import OPS
from support import as_tuple, assert_identical, codes, run_python

CAPACITY = 64


@contextmanager
def making_plans(count):
    before = _native.count_plans()[0]
    yield
    assert _native.count_plans()[0] - before == count


def evict_all():
    for length in range(1, CAPACITY + 1):
        opw.prelu(np.ones((length, 1, 1, 1, 1), np.float16), np.ones(1, np.float16))


def assert_each_as_if_first(calls):
    """In any order, each call gives what it gives with an empty cache."""
    wanted = []
    for call in calls:
        evict_all()
        wanted.append(call())
    for first in calls:
        for call, want in zip(calls, wanted, strict=True):
            first()
            got = call()
            assert_identical(got, want)
            assert [*map(strides_of, as_tuple(got))] == [*map(strides_of, as_tuple(want))]


def strides_of(array):
    return array.stride() if torch.is_tensor(array) else getattr(array, "strides", None)


def moved(value, offset):
    """The same values and strides at another address, `offset` elements past an aligned one."""
    if not torch.is_tensor(value):
        return value
    memory = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
    memory = torch.cat([memory.new_zeros(offset), memory])
    return memory.as_strided(value.shape, value.stride(), value.storage_offset() + offset)


@pytest.mark.parametrize("name", [op.name for op in OPS])
def test_a_plan_serves_tensors_at_other_addresses(name):
    for arguments in samples.of(name):
        first, second = ([moved(a, offset) for a in arguments] for offset in (0, 1))
        evict_all()
        with making_plans(1):
            want = samples.call_of(name)(*first)
        want, updated = ([moved(a, 0) for a in values] for values in (as_tuple(want), first))
        for tensor in filter(torch.is_tensor, first):
            tensor.untyped_storage().fill_(0x55)
        with making_plans(name == "unpack"):  # whose shapes lie in its data
            got = samples.call_of(name)(*second)
        for pair in zip([*as_tuple(got), *second], want + updated, strict=True):
            if torch.is_tensor(pair[0]):
                assert_identical(*pair)


def test_other_layouts_dtypes_attributes_and_libraries():
    class Subclass(np.ndarray):
        """Results are row-major for it, and follow the strides of a plain array."""

    x, alpha = torch.randn(4, 4, 4), torch.rand(4)
    swapped = x.transpose(0, 2)
    cases = [
        (x, alpha, "NCHW"),
        (x, alpha, "NHWC"),
        (x, alpha[:1].expand(4), "NCHW"),
        (x[:1].expand(4, 4, 4), alpha, "NCHW"),
        (x[:0], alpha, "NCHW"),
        (x.half(), alpha.half(), "NCHW"),
        (x.bfloat16(), alpha.bfloat16(), "NCHW"),
        (swapped, alpha, "NCHW"),
        (swapped.numpy(), alpha, "NCHW"),
        (swapped.numpy(), alpha.numpy(), "NCHW"),
        (swapped.numpy().view(Subclass), alpha.numpy(), "NCHW"),
    ]
    assert_each_as_if_first([lambda case=case: opw.prelu(*case, "channel") for case in cases])


def test_optional_tensors_out_and_the_dtype_that_follows_from_it():
    operands = codes(3, 8), codes(8, 5), torch.rand(3), torch.rand(5)
    bias = torch.randn(5)
    assert_each_as_if_first(
        [
            lambda: opw.quant_matmul(*operands),
            lambda: opw.quant_matmul(*operands, bias),
            lambda: opw.quant_matmul(*operands, None, torch.bfloat16),
            lambda: opw.quant_matmul(*operands, None, torch.float32),
            lambda: opw.quant_matmul(*operands, out=torch.empty(3, 5)),
            lambda: opw.quant_matmul(*operands, out=torch.empty(5, 3).T),
            lambda: opw.quant_matmul(*operands, out=torch.empty(3, 5, dtype=torch.bfloat16)),
        ]
    )


def test_output_masks_have_plans_of_their_own():
    operands = torch.randn(2, 3), torch.rand(1), torch.randn(2, 3)
    masks = None, [True, False], [False, True]
    calls = [lambda mask=mask: opw.prelu_grad(*operands, output_mask=mask) for mask in masks]
    assert_each_as_if_first(calls)
    with making_plans(0):
        for call in calls:
            call()


def test_packed_weights_share_a_plan_but_each_header_is_checked():
    x, scale = torch.randn(1, 64), torch.rand(64)
    weights = [opw.pack(codes(64, 64)) for _ in range(3)]
    other_shape = opw.pack(codes(63, 64))
    assert other_shape.shape == weights[0].shape
    evict_all()
    with making_plans(1):
        for packed in weights:
            want = reference.quant_linear(x, packed, scale)
            torch.testing.assert_close(opw.quant_linear(x, packed, scale), want)
        with pytest.raises(ValueError, match=r"got \[63,64\] packed"):
            opw.quant_linear(x, other_shape, scale)
        with pytest.raises(ValueError, match="not one that this release's `pack` made"):
            opw.quant_linear(x, torch.zeros_like(other_shape), scale)
    assert [len(opw.unpack(packed)) for packed in (weights[0], other_shape)] == [64, 63]


def test_addresses_and_values_are_checked_again():
    memory, alpha = torch.randn(12), torch.rand(1)
    opw.prelu(memory[:6], alpha, out=memory[6:])
    with making_plans(0), pytest.raises(ValueError, match="overlaps `x`"):
        opw.prelu(memory[:6], alpha, out=memory[1:7])
    ids = torch.tensor([0, 1])
    opw.assign_pos(ids, torch.tensor([1, 2]))
    with making_plans(0), pytest.raises(ValueError, match="assign_pos"):
        opw.assign_pos(ids, torch.tensor([2, 1]))


def test_a_tensor_on_another_device_is_not_taken_for_the_planned_one():
    x, alpha = torch.randn(3), torch.rand(1)
    opw.prelu(x, alpha)
    with pytest.raises((TypeError, ValueError), match="`alpha`"):
        opw.prelu(x, alpha.to("meta"))


def test_a_plan_follows_the_thread_count_even_into_a_forked_child():
    script = """
        import os, torch, opwright as opw
        x, alpha = torch.ones(1 << 20), torch.ones(1)
        for threads in (3, 2, 2):
            torch.set_num_threads(threads)
            opw.prelu(x, alpha)
        opw.set_num_threads(4)
        opw.prelu(x, alpha)
        if not os.fork():
            os._exit(int(opw.prelu(x, alpha).numpy().min() != 1))
        assert os.wait()[1] == 0
        opw.prelu(x, alpha)
        assert opw._native.count_plans()[0] == 3
    """
    trace = run_python(script, env={"OPWRIGHT_VERBOSE": "1"}).stderr
    counts = [word for word in trace.split() if word.startswith("threads=")]
    assert counts == [f"threads={count}" for count in (3, 2, 2, 4, 4, 4)]


def test_the_least_recently_used_plan_goes():
    kept, dropped, alpha = np.ones(2), np.ones(3), np.ones(1)
    evict_all()
    opw.prelu(kept, alpha)
    opw.prelu(dropped, alpha)
    opw.prelu(kept, alpha)
    for length in range(4, 4 + CAPACITY - 1):
        opw.prelu(np.ones(length), alpha)
    assert _native.count_plans()[1] == CAPACITY
    with making_plans(0):
        opw.prelu(kept, alpha)
    with making_plans(1):
        opw.prelu(dropped, alpha)


def test_a_plan_outlives_its_eviction_while_the_output_is_allocated():
    class Evicting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.empty_like:
                evict_all()
            return function(*args, **(kwargs or {}))

    x, alpha = torch.randn(5, 7), torch.rand(7)
    want = opw.prelu(x, alpha, mode="channel")
    with making_plans(CAPACITY), Evicting():
        got = opw.prelu(x, alpha, mode="channel")
    assert_identical(got, want)


def test_threads_share_a_plan_while_another_evicts_it():
    packed, scale = opw.pack(codes(512, 512)), torch.rand(512)
    inputs = torch.randn(3, 64, 512)
    wanted = [opw.quant_linear(x, packed, scale) for x in inputs]
    is_done = threading.Event()

    def repeat(x, want):
        return all(torch.equal(opw.quant_linear(x, packed, scale), want) for _ in range(50))

    def evict():
        while not is_done.wait(1e-4):
            evict_all()

    with ThreadPoolExecutor(4) as pool:
        evicting = pool.submit(evict)
        try:
            assert all(pool.map(repeat, inputs, wanted))
        finally:
            is_done.set()
        evicting.result()
