import copy
import gc
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.utils.flop_counter

import opwright

WIDTH, HIDDEN, WORDS, EXPERTS = 128, 512, 50, 4


def randn(*shape, dtype=torch.float32):
    source = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=source) / 4).to(dtype)


def block_with(dtype):
    """One function for tensors and symbols, with views, `out=` and ids that an op makes."""
    table, both = randn(WORDS, WIDTH, dtype=dtype), randn(2 * HIDDEN, WIDTH, dtype=dtype)
    codes, scale = opwright.quantize_per_token(randn(WIDTH, HIDDEN))
    packed, router = opwright.pack(codes.T), randn(WIDTH, EXPERTS, dtype=dtype)
    experts = randn(EXPERTS, 64, WIDTH, dtype=dtype), randn(EXPERTS, WIDTH, 32, dtype=dtype)

    def block(ids):
        x = opwright.embedding(ids, table)
        wide = x.new_empty((*ids.shape, 2 * HIDDEN))
        opwright.linear(x, both[:HIDDEN], out=wide[..., 0::2])
        opwright.linear(x, both[HIDDEN:], out=wide[..., 1::2])
        hidden = opwright.gated_activation(wide[..., :HIDDEN], wide[..., HIDDEN:])
        y = opwright.quant_linear(hidden, packed, scale, block_size=64)
        y, total = opwright.rmsnorm(y, residual=x, return_sum=True)
        rows = y.reshape(-1, WIDTH)
        routes = opwright.moe_gate(opwright.linear(rows, router.T), 2)
        return opwright.moe_experts(rows, *routes, *experts).reshape(y.shape), total

    return block


def recorded(function, *examples, **options):
    program = opwright.Program(**options)
    results = function(*(program.input(x.shape, x.dtype) for x in examples))
    program.finish(*results if isinstance(results, tuple) else (results,))
    return program


def ids_of(*shape, seed=0):
    return torch.randint(WORDS, shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (3, 70)])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_run_has_the_bits_of_the_single_calls(dtype, shape, threads):
    block = block_with(dtype)
    program = recorded(block, ids_of(*shape), threads=threads)
    for seed in range(3):
        ids = ids_of(*shape, seed=seed)
        torch.testing.assert_close(program.run(ids), block(ids), rtol=0, atol=0)


def test_empty_tensors_work():
    assert recorded(opwright.rmsnorm, randn(0, 4)).run(randn(0, 4)).shape == (0, 4)


def test_numpy_arrays_give_arrays_and_are_borrowed():
    x, weight = randn(3, 8).numpy(), randn(5, 8).numpy()
    program = recorded(lambda x: opwright.linear(x, weight), x)
    weight *= 2
    out = np.empty((3, 5), np.float32)
    assert program.run(x, out=out) is out
    np.testing.assert_array_equal(out, opwright.linear(x, weight))
    np.testing.assert_array_equal(program.run(x), out, strict=True)


def test_views_of_symbols_are_those_of_arrays():
    def views(x):
        picked = (
            x[np.int64(1), ::-2],
            x[None, :, 2, 1:].mT,
            x.swapaxes(0, 1)[-1],
            x.reshape(4, -1).T[:, 1:3],
        )
        return tuple(opwright.rmsnorm(view) for view in picked)

    x = randn(2, 4, 6).numpy()
    for ours, eager in zip(recorded(views, x).run(x), views(x), strict=True):
        np.testing.assert_array_equal(ours, eager, strict=True)


def test_threads_may_share_a_program():
    block = block_with(torch.float32)
    program, failures = recorded(block, ids_of(4, 30)), []

    def work(seed):
        ids = ids_of(4, 30, seed=seed)
        expected = block(ids)[0]
        failures.extend(seed for _ in range(20) if not torch.equal(program.run(ids)[0], expected))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


def test_a_bad_value_for_the_last_call_is_refused_before_the_first_writes():
    table, state = randn(WORDS, 4), randn(2, 4)

    def function(state, ids):
        opwright.gated_activation(state, out=state)
        return opwright.embedding(ids, table)

    program, before = recorded(function, state, ids_of(3)), state.clone()
    with pytest.raises(ValueError, match="embedding: `input` has 50"):
        program.run(state, torch.tensor([0, 1, WORDS]))
    assert torch.equal(state, before)
    program.run(state, ids_of(3))
    assert torch.equal(state, opwright.gated_activation(before))


def test_ids_that_an_op_makes_are_checked_in_their_turn():
    table = randn(3, 4)
    program = recorded(
        lambda logits: opwright.embedding(opwright.moe_gate(logits, 1)[0], table), randn(1, 8)
    )
    assert torch.equal(program.run(torch.eye(8)[2:3])[0], table[2:])
    with pytest.raises(ValueError, match="embedding: `input` has 5"):
        program.run(torch.eye(8)[5:6])


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        (
            lambda x: (x[:2],),
            ValueError,
            r"slot 0 must be a dense float32\[4,4\], got float32\[2,4\]",
        ),
        (lambda x: (x.T,), ValueError, "must be a dense"),
        (lambda x: (x.half(),), TypeError, r"got float16"),
        (lambda x: (x.tolist(),), TypeError, "must be an array or a tensor"),
        (lambda x: (x, x), TypeError, "takes 1 inputs, got 2"),
        (lambda x: (x.requires_grad_(),), RuntimeError, "requires a gradient"),
    ],
)
def test_a_wrong_input_is_refused(given, error, words):
    with pytest.raises(error, match=words):
        recorded(opwright.rmsnorm, randn(4, 4)).run(*given(randn(4, 4)))


def test_a_result_must_not_overlap_an_input_or_a_weight():
    x, weight = randn(4, 4), randn(4, 4)
    program = recorded(lambda x: opwright.linear(x, weight), x)
    with pytest.raises(ValueError, match="slot 0 overlaps slot 1"):
        program.run(x, out=x)
    with pytest.raises(ValueError, match="overlaps the fixed `weight` of linear"):
        program.run(x, out=weight)
    assert torch.equal(program.run(weight), opwright.linear(weight, weight))


@pytest.mark.parametrize(
    "move",
    [
        lambda layer: layer.half(),
        lambda layer: layer.share_memory(),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
        lambda layer: layer.weight.untyped_storage().resize_(0),
    ],
)
@torch.no_grad()
def test_a_weight_that_torch_has_moved_is_noticed(move):
    layer, x = torch.nn.Linear(4, 4, bias=False), randn(2, 4)
    program = recorded(lambda x: opwright.linear(x, layer.weight), x)
    assert torch.equal(program.run(x), opwright.linear(x, layer.weight))
    move(layer)
    with pytest.raises(opwright.Program.Stale, match="linear's `weight`"):
        program.run(x)


def test_autograd_and_tracers_are_never_bypassed():
    weight, x = torch.nn.Parameter(randn(4, 4)), randn(2, 4)
    program = recorded(lambda x: opwright.linear(x, weight, out=x.new_empty(x.shape)), x)
    with pytest.raises(RuntimeError, match="requires a gradient"):
        program.run(x)
    with torch.no_grad():
        counter = torch.utils.flop_counter.FlopCounterMode(display=False)
        out = torch.ones(2, 4)
        with counter, pytest.raises(RuntimeError, match="a dispatch mode"):
            program.run(x, out=out)
    loss = (weight[:2] * out).sum()
    with torch.no_grad():
        program.run(x, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_program_keeps_its_weights_alive_and_no_longer():
    weight = randn(4, 4).numpy().copy()
    program = recorded(lambda x, weight=weight: opwright.linear(x, weight), weight)
    alive = weakref.ref(weight)
    del weight
    assert alive() is not None
    del program
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda p, x: x + 1, TypeError, "has no values"),
        (lambda p, x: np.sin(x), TypeError, "has no values"),
        (lambda p, x: bool(x == 0), TypeError, "has no values"),
        (lambda p, x: x[[0, 1]], TypeError, "takes ints, slices"),
        (lambda p, x: x.expand(4), ValueError, "to fewer axes"),
        (
            lambda p, x: opwright.linear(x, randn(2, 4, dtype=torch.cfloat).conj().imag),
            ValueError,
            "`weight` is a lazily negated view",
        ),
        (lambda p, x: x.T.reshape(-1), ValueError, "without a copy"),
        (lambda p, x: opwright.linear(x, randn(3, 5)), ValueError, "linear: `weight`"),
        (lambda p, x: opwright.gated_activation(x[1:], out=x[:-1]), ValueError, "overlaps `gate`"),
        (lambda p, x: opwright.reference.rmsnorm(x), TypeError, "cannot be recorded"),
        (
            lambda p, x: opwright.linear(x, opwright.Program().input((2, 4), "float32")),
            ValueError,
            "not a tensor of this program",
        ),
        (lambda p, x: p.finish(x), ValueError, "no op makes result 0"),
        (lambda p, x: p.finish(opwright.rmsnorm(x)[:1]), ValueError, "whole tensor"),
        (lambda p, x: p.finish(opwright.rmsnorm(randn(2, 2))), TypeError, "only recorded if"),
        (lambda p, x: p.input((2,), "complex64"), TypeError, "`dtype` must be one of"),
        (lambda p, x: p.run(randn(3, 4)), ValueError, "call `finish` before `run`"),
        (lambda p, x: copy.copy(p), TypeError, "cannot be pickled or copied"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_program_usable(mistake, error, words):
    program, array = opwright.Program(), randn(3, 4)
    x = program.input(array.shape, array.dtype)
    with pytest.raises(error, match=words):
        mistake(program, x)
    program.finish(opwright.rmsnorm(x))
    assert torch.equal(program.run(array), opwright.rmsnorm(array))
    with pytest.raises(ValueError, match="already finished"):
        opwright.rmsnorm(x)


def test_a_result_that_is_only_partly_written_is_refused():
    program = opwright.Program()
    x, result = program.input((2, 4), "float32"), program.empty((2, 8), "float32")
    opwright.gated_activation(x, out=result[:, :4])
    with pytest.raises(ValueError, match="no op makes the rest of result 0"):
        program.finish(result)
    opwright.gated_activation(x, out=result[:, 4:])
    program.finish(result)
    assert np.array_equal(program.run(np.zeros((2, 4), np.float32)), np.zeros((2, 8)))


def test_reading_a_temporary_that_nothing_wrote_is_refused():
    program = opwright.Program()
    result = opwright.rmsnorm(program.empty((2, 2), "float32"))
    with pytest.raises(ValueError, match="call 0, rmsnorm, reads `input`"):
        program.finish(result)


def reads_what_is_recorded(x, array):
    opwright.gated_activation(x, out=array)
    return opwright.multiply_add(x, opwright.rmsnorm(array[1:]).expand(2, 4))


def writes_what_is_recorded(x, array):
    y = opwright.linear(x, array)
    opwright.gated_activation(randn(2, 4), out=array)
    return y, opwright.linear(x, array)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (reads_what_is_recorded, "rmsnorm got only arrays.*`input` overlaps `out` of a recorded"),
        (writes_what_is_recorded, "`out` overlaps `weight` of a recorded linear"),
    ],
)
def test_a_call_that_runs_would_miss_is_refused(function, words):
    with pytest.raises(ValueError, match=words):
        recorded(lambda x: function(x, randn(2, 4)), randn(2, 4))


def test_other_calls_may_run_during_a_recording():
    both, weight, x = randn(2, 8), randn(4, 4), randn(2, 4)

    def function(x):
        opwright.linear(x, weight, out=both[:, :4])
        return opwright.multiply_add(x, opwright.linear(both[:, 4:], weight), both[:, :4])

    given_up = opwright.Program()
    function(given_up.input(x.shape, x.dtype))
    assert torch.equal(recorded(function, x).run(x), function(x))


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_result_goes_to_its_own_keyword(is_fixed):
    x, weight = randn(1, 4, 8), randn(4, 3)
    ours, eager = randn(1, 4, 2), randn(1, 4, 2)

    def function(x, state=ours):
        return opwright.causal_conv1d_fn(x, weight, initial_states=state, final_states_out=state)

    inputs = (x,) if is_fixed else (x, ours)
    program = recorded(function, *inputs)
    for _ in range(2):
        assert torch.equal(program.run(*inputs), function(x, eager))
        assert torch.equal(ours, eager)
    for wrong in ours.half(), randn(1, 4, 3):
        with pytest.raises((TypeError, ValueError), match="`final_states_out` cannot take"):
            recorded(
                lambda x, it=wrong: opwright.causal_conv1d_fn(x, weight, final_states_out=it), x
            )
