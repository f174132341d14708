"""The ops on torch's CUDA tensors. On unittest, since a machine with a GPU may lack pytest."""

import copy
import io
import pickle
import subprocess
import sys
import threading
import unittest

import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opwright as opw


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def learned(*shape, scale=1.0):
    return (torch.randn(shape) * scale).requires_grad_()


def ints(*values):
    return torch.tensor(values)


def packed_compressor(x, wkv, wgate, ape, cu_seqlens):
    return opw.compressor(x, wkv, wgate, None, ape, cu_seqlens=cu_seqlens, coff=2)


def samples():
    """Each op's function and its inputs on the CPU."""
    torch.manual_seed(0)
    return {
        "prelu": (
            lambda x, alpha: opw.prelu(x, alpha, mode="channel"),
            (learned(4, 6, 9, 9), learned(6)),
        ),
        "quantize_per_token": (opw.quantize_per_token, (torch.randn(3, 7, 300),)),
        "quant_matmul": (
            opw.quant_matmul,
            (codes(70, 300), codes(200, 300).T, torch.rand(70) / 99, torch.rand(200) / 99),
        ),
        "quant_linear": (
            lambda x, b, scale, bias: opw.quant_linear(x, b, scale, bias, 64),
            (learned(2, 35, 300), codes(200, 300).T, torch.rand(200) / 99, learned(200)),
        ),
        "prune_gate_by_capacity": (
            lambda ids, quotas: opw.prune_gate_by_capacity(ids, quotas, 4, 1),
            (torch.randint(-1, 4, (5000,)), ints(9, 0, 700, 5000)),
        ),
        "bwd_dadt_cumsum_fused": (
            lambda *given: opw.bwd_dadt_cumsum_fused(*given[:4], None, 16, given[4]),
            (*(-torch.rand(4, 2, 3, 100)), ints(0, 37, 100)),
        ),
        "compressor": (
            packed_compressor,
            (
                learned(50, 64),
                *(learned(32, 64, scale=0.1) for _ in range(2)),
                learned(4, 32),
                ints(0, 21, 50),
            ),
        ),
        "rmsnorm_rope": (
            opw.rmsnorm_rope,
            (learned(21, 64), learned(64), torch.rand(21, 8), torch.rand(21, 8)),
        ),
    }


def on_gpu(tensors):
    return [t.detach().cuda().requires_grad_(t.requires_grad) for t in tensors]


def outcome(function, inputs):
    """The results, then the gradients."""
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    if wanted := [tensor for tensor in inputs if tensor.requires_grad]:
        weights = torch.linspace(-1, 1, results[0].numel()).view_as(results[0])
        results += torch.autograd.grad(results[0], wanted, weights.to(results[0]))
    return [result.detach() for result in results]


def assert_same(got, want, share=0.0):
    for ours, theirs in zip(got, want, strict=True):
        atol = share * theirs.abs().max().item() if theirs.is_floating_point() else 0
        assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=atol)


def keep_the_stream_busy():
    torch.cuda._sleep(200_000_000)  # cycles


class EveryOp(unittest.TestCase):
    def each(self, check):
        for name, (function, inputs) in samples().items():
            with self.subTest(name):
                check(function, inputs)

    def test_results_and_gradients_are_the_cpus(self):
        def check(function, inputs):
            got = outcome(function, on_gpu(inputs))
            assert all(tensor.is_cuda for tensor in got)
            assert_same(got, outcome(function, inputs), 5e-5)

        self.each(check)

    def test_autocast_is_that_of_the_tensors_device(self):
        def check(function, inputs):
            there = on_gpu(inputs)
            got = outcome(torch.autocast("cuda", torch.bfloat16)(function), there)
            assert_same(got, outcome(torch.autocast("cpu", torch.bfloat16)(function), inputs), 0.02)
            assert_same(outcome(torch.autocast("cpu")(function), there), outcome(function, there))

        self.each(check)

    def test_compiled_and_checkpointed_calls_give_the_same_bits(self):
        def check(function, inputs):
            there = on_gpu(inputs)
            want = outcome(function, there)
            torch.compiler.reset()
            compiled = torch.compile(lambda *a: function(*a), fullgraph=True, dynamic=True)
            assert_same(outcome(compiled, there), want)
            again = outcome(lambda *a: checkpoint(function, *a, use_reentrant=False), there)
            assert_same(again, want)

        self.each(check)

    def test_a_call_follows_the_current_stream_and_does_not_wait(self):
        @torch.no_grad()
        def check(function, inputs):
            there = [tensor.detach().cuda() for tensor in inputs]
            want = outcome(function, there)
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                # Loading a kernel and asking the driver for memory may wait, so do both first.
                late = [torch.empty_like(tensor) for tensor in there]
                torch._foreach_copy_(late, there)
                outcome(function, late)
                torch._foreach_zero_(late)
                torch.cuda.synchronize()
                keep_the_stream_busy()
                torch._foreach_copy_(late, there)
                got = outcome(function, late)
                assert not stream.query()
                assert_same(got, want)

        self.each(check)

    def test_a_graph_replays_on_new_values(self):
        def check(function, inputs):
            there = [tensor.detach().cuda() for tensor in inputs]
            slots = [torch.zeros_like(tensor) for tensor in there]
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                got = outcome(function, slots)
            torch._foreach_copy_(slots, there)
            graph.replay()
            assert_same(got, outcome(function, there))

        self.each(check)

    def test_threads_on_streams_of_their_own(self):
        calls = [(function, on_gpu(inputs)) for function, inputs in samples().values()]
        want, got = [outcome(*call) for call in calls], []

        def work():
            with torch.cuda.stream(torch.cuda.Stream()):
                got.extend([[outcome(*call) for call in calls] for _ in range(5)])

        torch.cuda.synchronize()
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        torch.cuda.synchronize()
        assert len(got) == 20
        for results in got:
            for ours, theirs in zip(results, want, strict=True):
                assert_same(ours, theirs)


class Refusals(unittest.TestCase):
    def refuses(self, words):
        return self.assertRaisesRegex(ValueError, words)  # noqa: PT027

    def test_devices_are_named(self):
        for needs_grad in False, True:
            x = torch.ones(4, 4, device="cuda", requires_grad=needs_grad)
            with self.refuses("`alpha` must be on cuda:0 like `x`, got the CPU"):
                opw.prelu(x, torch.ones(1))
            with self.refuses("`logits` must be on the CPU, got cuda:0; this op has no CUDA back"):
                opw.moe_gate(x, top_k=1)
        with self.refuses("the reference runs on the CPU"):
            opw.reference.prelu(x.detach(), x.detach()[0, :1])

    def test_bad_values_mark_the_result_and_are_reported_once(self):
        ids, quotas = ints(0, 9, 1).cuda(), ints(5, 5).cuda()
        kept = opw.prune_gate_by_capacity(ids, quotas, 2, 1)
        assert kept.tolist() == [-(2**63)] * 3
        with self.refuses("prune_gate_by_capacity: `gate_idx` .* got 9"):
            opw.synchronize()
        opw.synchronize()

    def test_the_next_call_reports_them_and_the_cache_is_unchanged(self):
        x, weight = torch.randn(1, 8, 16).cuda(), torch.randn(8, 16).cuda()
        cache = torch.zeros(2, 4, 16).cuda()
        table = ints(2).cuda()
        pooled = opw.compressor(x, weight, weight, cache, state_block_table=table, cache_mode=3)
        assert pooled.isnan().all()
        assert not cache.any()
        with self.refuses("compressor: `state_block_table`"):
            opw.quantize_per_token(x)

    def test_a_graph_is_checked_at_each_replay(self):
        ids, quotas = ints(0, 9, 0).cuda(), ints(1, 1).cuda()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kept = opw.prune_gate_by_capacity(ids, quotas, 2, 1)
        graph.replay()
        with self.refuses("got 9"):
            opw.synchronize()
        ids[1] = 1
        graph.replay()
        opw.synchronize()
        assert kept.tolist() == [0, 1, -1]


class Layers(unittest.TestCase):
    def test_a_quantized_layer_keeps_its_bits_wherever_it_goes(self):
        linear, x = torch.nn.Linear(300, 200), torch.randn(5, 300)
        layer = opw.nn.QuantLinear.from_float(linear)
        want, moved = layer(x), copy.deepcopy(layer).cuda()
        loaded = opw.nn.QuantLinear(300, 200, device="meta").to_empty(device="cuda")
        loaded.load_state_dict(layer.state_dict())
        torch.save(moved.state_dict(), saved := io.BytesIO())
        saved.seek(0)
        assigned = opw.nn.QuantLinear(300, 200, device="meta")
        assigned.load_state_dict(torch.load(saved), assign=True)
        quantized_there = opw.nn.QuantLinear.from_float(linear.cuda())
        for there in moved, loaded, assigned, quantized_there, pickle.loads(pickle.dumps(moved)):
            assert_same([there(x.cuda()), there.weight.clone()], [want, layer.weight.clone()])
            assert_same([there.cpu()(x)], [want])

    def test_a_compressor_decodes_as_on_the_cpu(self):
        layer, x = opw.nn.Compressor(64, 32, coff=2, rope_dim=16), torch.randn(2, 24, 64)
        want = layer(x)
        state = layer.cuda().new_state(2)
        got = [layer(part, state) for part in x.cuda().split([13, *[1] * 11], 1)]
        assert_same([torch.cat(got, 1)], [want], 5e-5)

    def test_a_compressor_can_be_recorded_but_not_with_a_state(self):
        layer, x = opw.nn.Compressor(64, 32, rope_dim=16).cuda(), torch.randn(2, 24, 64).cuda()
        want, state = layer(x).detach(), layer.new_state(2)
        with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = layer(x)
            with self.assertRaisesRegex(RuntimeError, "CUDA graph"):  # noqa: PT027
                layer(x, state)
        graph.replay()
        assert_same([got], [want], 5e-5)


FIRST_USE = """
import opwright as opw, torch

x, edges = torch.ones(64, 64).cuda(), torch.tensor([0, 64]).cuda()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    pooled = opw.compressor(x, x, x, cu_seqlens=edges)
graph.replay()
print(pooled.max().item(), (x @ x).max().item())
"""


class FirstUse(unittest.TestCase):
    def test_it_may_be_in_a_graph_and_the_import_may_precede_torchs(self):
        assert subprocess.check_output([sys.executable, "-c", FIRST_USE]) == b"64.0 64.0\n"


@unittest.skipIf(torch.cuda.mem_get_info()[0] < 30 << 30, "needs 30 GB of the GPU's memory")
class PastTwoBillionElements(unittest.TestCase):
    """The last rows of a large call are those of a small one."""

    def setUp(self):
        self.x = torch.randn((1 << 19) + 64, 4096, device="cuda", dtype=torch.bfloat16)
        self.addCleanup(delattr, self, "x")

    def check(self, function, last=64):
        whole, part = outcome(function, [self.x]), outcome(function, [self.x[-64:]])
        assert_same([result[-last:] for result in whole], part, 2**-7)

    def test_rows(self):
        x, alpha = self.x, self.x[0].clone()
        b, scale = codes(4096, 4096).cuda().T, x[0].float() / 999
        self.check(lambda x: opw.prelu(x, alpha, mode="channel"))
        self.check(lambda x: opw.prelu_grad(x, alpha, x, mode="channel")[0])
        self.check(opw.quantize_per_token)
        self.check(lambda x: opw.quant_linear(x, b, scale))
        self.check(lambda x: opw.quant_linear(x, b, scale, None, 128))
        self.check(lambda x: opw.bwd_dadt_cumsum_fused(*[x[:, None]] * 4, out_dtype=x.dtype))
        self.check(lambda x: opw.compressor(x[None], self.x[:16] / 64, self.x[:16] / 64)[0], 16)

    def test_routes(self):
        ids = torch.zeros(self.x.numel(), dtype=torch.int32, device="cuda")
        opw.prune_gate_by_capacity(ids, ints(len(ids) - 3).cuda(), 1, 1, out=ids)
        assert ids[-4:].tolist() == [0, -1, -1, -1]
        assert not ids[:-3].any()


if __name__ == "__main__":
    unittest.main()
