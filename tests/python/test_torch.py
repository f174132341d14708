"""What every op gets from its declaration when PyTorch is there."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import opwright as opw
import samples
from opwright._schema import OPS
from support import as_tuple, assert_identical, codes, run_python

every_op = pytest.mark.parametrize("name", [op.name for op in OPS])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.results = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.results[op.name()] = op(*args, **(kwargs or {}))
        return self.results[op.name()]


@every_op
def test_opcheck(name):
    op = getattr(torch.ops.opwright, name).default
    for arguments in samples.of(name):
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        # The fourth adds all results to the first in place, so that must not be one of ids. The
        # next test makes the same comparison.
        results = [result for result in as_tuple(op(*arguments)) if result is not None]
        if not any(other.requires_grad for other in results[1:]) or results[0].is_floating_point():
            checks.append("test_aot_dispatch_dynamic")
        torch.library.opcheck(op, arguments, test_utils=checks)


def results_and_gradients(function, arguments):
    results = [result for result in as_tuple(function(*arguments)) if result is not None]
    leaves = [a for a in arguments if torch.is_tensor(a) and a.requires_grad]
    if not leaves:
        return results or [a for a in arguments if torch.is_tensor(a)], ()
    first = next(result for result in results if result.is_floating_point())
    # A compiled graph makes its gradient row-major, and a layout may decide the order of a sum.
    return results, torch.autograd.grad(first, leaves, 2 * first.detach().contiguous())


@every_op
def test_one_dynamic_graph_serves_all_sizes(name):
    for which in range(len(samples.of(name))):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        op = samples.call_of(name)
        compiled = torch.compile(op, fullgraph=True, dynamic=True, backend=counter)
        compilations = []
        for size in (7, 11, 23):
            got, want = (
                results_and_gradients(function, samples.of(name, size)[which])
                for function in (compiled, op)
            )
            torch.testing.assert_close(got, want, rtol=0, atol=0)
            compilations.append(counter.frame_count)
        assert compilations[-1] == compilations[0] > 0


def test_a_model_compiles_with_inductor():
    linear = opw.nn.QuantLinear.from_float(torch.nn.Linear(32, 16))
    model = torch.nn.Sequential(opw.nn.PReLU(32, data_format="NLC"), linear, torch.nn.Tanh())
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for tokens in (3, 9):
        x = torch.randn(2, tokens, 32, requires_grad=True)
        torch.testing.assert_close(*(results_and_gradients(f, [x]) for f in (compiled, model)))


def test_compiled_code_takes_out_and_sizes_from_data():
    def function(a, packed, a_scale, b_scale, out):
        return opw.quant_matmul(a, opw.unpack(packed), a_scale, b_scale, None, np.float32, out=out)

    arguments = codes(3, 9), opw.pack(codes(9, 5)), torch.rand(3), torch.rand(5)
    out = torch.zeros(3, 5)
    torch.compile(function, fullgraph=True, backend="aot_eager")(*arguments, out)
    assert_identical(out, opw.quant_matmul(*arguments, out_dtype="float32"))


def test_only_wanted_gradients_are_computed():
    for wanted in range(2):
        leaves = [
            torch.randn(3, requires_grad=wanted == 0),
            torch.ones(1, requires_grad=wanted == 1),
        ]
        out = opw.prelu(*leaves).sum()
        with Recorder() as recorder:
            out.backward()
        computed = [grad is not None for grad in recorder.results["opwright::prelu_grad"]]
        assert computed == [wanted == 0, wanted == 1]


def test_nothing_is_saved_that_is_not_needed():
    saved = []
    x, alpha = torch.randn(3, requires_grad=True), torch.ones(1)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        with torch.no_grad():
            assert opw.prelu(x, alpha).grad_fn is None
            assert torch.ops.opwright.prelu(x, alpha).grad_fn is None
        assert not saved
        opw.prelu(x, alpha)
        assert len(saved) == 2

    activations = x * 2
    alive = weakref.ref(activations.untyped_storage())
    out = opw.quant_linear(activations, codes(3, 2), torch.rand(2))
    del activations
    gc.collect()
    assert alive() is None
    out.sum().backward()


@pytest.mark.parametrize("way", ["eager", "compiled", "vmap"])
def test_an_array_counts_with_its_value_at_the_call(way):
    x, alpha = torch.full((2, 3), -1.0, requires_grad=True), np.float32([0.25])

    def function(x):
        return opw.prelu(x, alpha)

    wrap = {"compiled": torch.compile(fullgraph=True), "vmap": torch.vmap}.get(way)
    out = (wrap(function) if wrap else function)(x)
    alpha[0] = 7
    out.sum().backward()
    assert x.grad.unique().tolist() == [0.25]


@pytest.mark.parametrize("name", [op.name for op in OPS if any(p.in_place for p in op.inputs)])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_no_op_updates_a_cache_again_in_the_backward_pass(name, use_reentrant):
    arguments = [a.detach() if torch.is_tensor(a) else a for a in samples.of(name)[-1]]

    def function(weight):
        result = samples.call_of(name)(*arguments)
        return weight * (arguments[0] if result is None else result).sum()

    loss = checkpoint(function, torch.ones((), requires_grad=True), use_reentrant=use_reentrant)
    after_the_call = [a.clone() for a in arguments if torch.is_tensor(a)]
    with pytest.raises(RuntimeError, match="cannot be recomputed"):
        loss.backward()
    assert_identical([a for a in arguments if torch.is_tensor(a)], after_the_call)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_final_states_are_not_written_again_in_the_backward_pass(use_reentrant, compiles):
    x, weight, history = torch.randn(1, 2, 5), torch.randn(2, 3), torch.randn(1, 2, 2)

    def function(weight):
        initial = None if compiles else history  # the compiler itself refuses to overwrite them
        return opw.causal_conv1d_fn(x, weight, initial_states=initial, final_states_out=history)

    call = torch.compile(function, fullgraph=True, backend="aot_eager") if compiles else function
    out = checkpoint(call, weight.requires_grad_(), use_reentrant=use_reentrant)
    with pytest.raises(RuntimeError, match="`final_states_out`, so it cannot be recomputed"):
        out.sum().backward()


def test_gradients_that_do_not_exist_raise():
    x, alpha = torch.randn(3, requires_grad=True), torch.ones(1, requires_grad=True)
    (grad,) = torch.autograd.grad(opw.prelu(x, alpha).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="prelu has no second derivative"):
        grad.sum().backward()
    with pytest.raises(RuntimeError, match="no gradient for `b_scale`"):
        opw.quant_linear(x, codes(3, 1), alpha).sum().backward()
    scale = torch.compile(opw.quantize_per_token, fullgraph=True, backend="aot_eager")(x)[1]
    with pytest.raises(RuntimeError, match="no gradient for `x`"):
        scale.backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        opw.prelu(forward_ad.make_dual(torch.ones(3), torch.ones(3)), torch.ones(1))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: torch.ops.opwright.prelu(x, torch.ones(1)), (x,), (x,))
    with pytest.raises(NotImplementedError, match=r"torch\.func\.grad"):
        torch.func.grad(lambda x: opw.prelu(x, torch.ones(1)).sum())(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_autocast_is_torchs(dtype, low):
    x, alpha = torch.randn(4, 8, dtype=dtype), torch.rand(1, dtype=dtype, requires_grad=True)
    linear = torch.nn.Linear(8, 2)
    with torch.autocast("cpu", dtype=low):
        assert_identical(opw.prelu(x, alpha.detach()), F.prelu(x, alpha.detach()))
        assert opw.prelu(x, alpha.detach(), out=torch.empty_like(x)).dtype == dtype
        assert opw.nn.QuantLinear.from_float(linear)(x.float()).dtype == linear(x.float()).dtype
        out = opw.prelu(x, alpha)
    out.sum().backward()
    assert alpha.grad.dtype == dtype


def test_the_negation_bit_counts():
    x, alpha = torch.tensor([1 + 2j, 3 - 4j]).conj().imag, torch.tensor([0.5])
    assert x.is_neg()
    for prelu in (opw.prelu, opw.reference.prelu, torch.ops.opwright.prelu):
        assert prelu(x, alpha).tolist() == [-1, 4]
    with pytest.raises(ValueError, match="negated"):
        opw.prelu(torch.ones(2), alpha, out=x)


def test_out_respects_autograd():
    x, alpha = torch.randn(3), torch.ones(1, requires_grad=True)
    with pytest.raises(ValueError, match="`out` cannot be used"):
        opw.prelu(x, alpha, out=torch.empty(3))
    loss = (x * alpha).sum()
    assert opw.prelu(x, alpha.detach(), out=x) is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_other_devices_and_layouts_are_named(requires_grad):
    alpha = torch.ones(1, requires_grad=requires_grad)
    with pytest.raises(
        ValueError, match="prelu: `x` must be on the CPU or on CUDA, got device meta"
    ):
        opw.prelu(torch.ones(3, device="meta"), alpha)
    with pytest.raises(TypeError, match=r"`x` must be a plain strided tensor.*sparse"):
        opw.prelu(torch.ones(3).to_sparse(), alpha)
    with pytest.raises(TypeError, match="`x` must be float32, float64"):
        opw.prelu(torch.ones(3, dtype=torch.int32), alpha)
    with pytest.raises(ValueError, match="`mode` must be all"):
        opw.prelu(torch.ones(3), alpha, mode="none")
    with FakeTensorMode(), pytest.raises(ValueError, match="got device mps"):
        torch.ops.opwright.prelu(torch.ones(3, device="mps"), torch.ones(1, device="mps"))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_integer_past_64_bits_is_named(requires_grad):
    with pytest.raises(ValueError, match="`group_size`"):
        opw.rmsnorm_gated(
            torch.ones(2, requires_grad=requires_grad), torch.ones(2), group_size=10**30
        )


def test_tracers_subclasses_and_vmap_see_the_op():
    x, alpha = torch.randn(4, 3), torch.rand(1)
    want = F.prelu(x, alpha)
    with Recorder() as recorder:
        opw.prelu(x, alpha)
    assert list(recorder.results) == ["opwright::prelu"]
    assert_identical(torch.vmap(opw.prelu, (0, None))(x, alpha), want)
    assert_identical(
        torch.export.export(opw.nn.PReLU(init=alpha.item()), (x * 0,)).module()(x), want
    )

    class Tagged(torch.Tensor):
        pass

    assert type(opw.prelu(x.as_subclass(Tagged), alpha)) is Tagged
    with torch.device("meta"):
        assert_identical(opw.prelu(x, alpha), want)
    assert_identical(opw.prelu(x.numpy(), alpha), want)
    for slope in (np.float32(1), np.float32([1, 2])[:0:-1], memoryview(np.float32([1]))):
        assert opw.prelu(x.clone().requires_grad_(), slope).grad_fn
    with pytest.raises(ValueError, match="read-only"):
        opw.prelu(x[0].as_subclass(Tagged), alpha, out=np.frombuffer(bytes(12), np.float32))


@pytest.mark.parametrize("order", ["torch, opwright", "opwright, torch"])
def test_threads_in_either_import_order(order):
    done = run_python(
        f"""
        import {order}, glob, os, threading
        x, alpha = torch.randn(1 << 22), torch.ones(1)
        torch.set_num_threads(4)
        x.exp()
        before = len(os.listdir("/proc/self/task"))
        torch.ops.opwright.prelu(x, alpha)
        assert len(os.listdir("/proc/self/task")) == before
        maps = {{line.split()[-1] for line in open("/proc/self/maps")}}
        (runtime,) = [path for path in maps if "omp" in os.path.basename(path) and ".so" in path]
        bundled = glob.glob(os.path.dirname(torch.__file__) + "/lib/libgomp*")
        assert not bundled or os.path.samefile(runtime, bundled[0]) == {order.startswith("torch")}
        opwright.set_num_threads(3)
        opwright.prelu(x, alpha)
        assert opwright.get_num_threads() == 3
        opwright.set_num_threads(0)
        torch.set_num_threads(5)
        # OpenMP's count for a new thread is not torch's.
        threading.Thread(target=opwright.prelu, args=(x, alpha), kwargs={{"out": x}}).start()
        """,
        env={"OPWRIGHT_VERBOSE": "1"},
    )
    counts = [word for word in done.stderr.split() if word.startswith("threads=")]
    assert counts == ["threads=4", "threads=3", "threads=5"]


def test_a_child_that_imports_after_the_fork_does_not_hang():
    run_python("""
        import os, signal, numpy as np, torch
        torch.set_num_threads(2)
        torch.ones(1 << 22).exp()
        if os.fork() == 0:
            signal.alarm(60)
            import opwright
            opwright.prelu(np.ones(1 << 22), np.ones(1))
            os._exit(0)
        assert os.wait()[1] == 0
    """)


def test_a_forked_worker_gets_its_threads_and_defaults_keep_to_its_cpus(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = """
        import os, signal, torch, opwright
        x, alpha = torch.ones(1 << 20).exp(), torch.ones(1)
        if os.fork() == 0:
            signal.alarm(60)
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            opwright.prelu(x, alpha)
            opwright.prelu(x.numpy(), alpha.numpy())
            before = len(os.listdir("/proc/self/task"))
            opwright.set_num_threads(3)
            opwright.prelu(x, alpha)
            os._exit((before, len(os.listdir("/proc/self/task"))) != (1, 3))
        assert os.wait()[1] == 0
    """
    run_python(script)


def test_a_torch_without_the_exchange_api_works():
    run_python("""
        import torch
        torch.Tensor.__dlpack_c_exchange_api__ = None
        import opwright
        x = torch.tensor([-2.0, 2], dtype=torch.bfloat16, requires_grad=True)
        opwright.prelu(x, x.detach()[1:]).sum().backward()
        assert x.grad.tolist() == [2, 1]
        x = x.detach()
        assert opwright.prelu(x, x[1:], out=torch.empty_like(x)).tolist() == [-4, 2]
    """)
