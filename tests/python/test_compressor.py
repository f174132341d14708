import itertools
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opwright as opw
from bench.compressor import SCENARIOS, in_torch
from support import assert_identical, to_numpy

GRADIENTS = "d_x", "d_wkv", "d_wgate", "d_ape"
INDICES = "cu_seqlens", "seqused", "start_pos"


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def draw(batch, tokens, hidden, width, ratio, coff, dtype=torch.float32):
    """x, wkv, wgate and ape."""
    weights = (torch.randn(2, coff * width, hidden) / hidden**0.5).to(dtype)
    return torch.randn(batch, tokens, hidden).to(dtype), *weights, torch.randn(ratio, coff * width)


def assert_within(got, want, share, name=""):
    """Every element, against the largest magnitude."""
    assert_close(
        got.double(),
        want.double(),
        rtol=0,
        atol=share * want.abs().max().item(),
        msg=lambda text: f"{name}: {text}",
    )


# ---- Upstream, PyTorch and transformers ----


@pytest.mark.parametrize("ops", [opw, opw.reference], ids=["kernel", "reference"])
@pytest.mark.parametrize("widened", [False, True])
def test_upstream_vectors(golden, widened, ops):
    files = sorted((golden / "compressor").glob("*.safetensors"))
    assert files
    for path in files:
        with safe_open(path, "pt") as file:
            names = file.keys()
            meta, t = file.metadata(), {name: file.get_tensor(name) for name in names}
        dtype = torch.float32 if widened else t["x"].dtype
        fine = 2e-5 if "sharp" in path.name else 3e-6
        coarse = fine + (0 if widened else torch.finfo(dtype).eps)
        operands = [t[name].to(dtype) for name in ("x", "wkv", "wgate")]
        shared = {name: t.get(name) for name in INDICES}
        shared |= {name: int(meta[name]) for name in ("cmp_ratio", "coff")}

        cache, mode = t["state_cache"].clone(), int(meta["cache_mode"])
        out, score, kv = ops.compressor(
            *operands,
            cache,
            t["ape"],
            state_block_table=t["state_block_table"],
            cache_mode=mode,
            return_saved=True,
            **shared,
        )
        assert_within(out, t["cmp_kv_hi"], coarse, path.name)
        assert_within(score, t["softmax_score"], 5 * fine, path.name)
        assert_within(kv, t["kv"], fine, path.name)
        assert_within(cache, t["state_cache_out"], fine, path.name)
        assert not any(result[t["valid"] == 0].any() for result in (out, score, kv))
        untouched = (t["state_cache_out"] == t["state_cache"]).all(-1)
        assert torch.equal(cache[untouched], t["state_cache"][untouched])

        if "d_cmp_kv" in t:
            saved = t["d_cmp_kv"].to(dtype), t["softmax_score"], t["kv"]
            for name, grad in zip(
                GRADIENTS, ops.compressor_grad(*operands, *saved, **shared), strict=True
            ):
                assert_within(grad, t[f"{name}_hi"], fine if name == "d_ape" else coarse, name)


def value_and_gradients(function, leaves, grad):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_three_way_criterion_at_model_size(scenario, dtype):
    """Our errors against float64, over those of plain PyTorch in the same dtype."""
    width, ratio, coff = SCENARIOS[scenario]
    leaves = draw(1, 256, 4096, width, ratio, coff, dtype)
    grad = torch.randn(1, 256 // ratio, width).to(dtype)
    exact = value_and_gradients(lambda *t: in_torch(*t, coff), [t.double() for t in leaves], grad)
    plain = value_and_gradients(lambda *t: in_torch(*t, coff, products=emulated), leaves, grad)
    ours = value_and_gradients(
        lambda x, wkv, wgate, ape: opw.compressor(x, wkv, wgate, None, ape, ratio, coff=coff),
        leaves,
        grad,
    )

    def errors(got, want):
        error = (got.double() - want).abs()
        relative = error / (want.abs() + want.abs().mean() / 128)
        return torch.stack([relative.max(), relative.mean(), error.square().mean().sqrt()])

    for mine, theirs, want in zip(ours, plain, exact, strict=True):
        assert (errors(mine, want) < errors(theirs, want) * torch.tensor([10, 2, 2])).all()


def emulated(x, weight):
    """A 16-bit product with float32 sums, which is very slow in torch on some CPUs."""
    return torch.nn.functional.linear(x.float(), weight.float()).to(x.dtype)


@pytest.mark.parametrize("coff", [1, 2])
def test_finite_differences(coff):
    x, wkv, wgate, ape = draw(1, 19, 6, 5, 3, coff)
    weight, angles = torch.rand(5) + 0.5, torch.randn(8, 2)
    options = {"cu_seqlens": ints(0, 8, 19), "seqused": ints(7, 11), "coff": coff}

    def function(x, wkv, wgate, ape, weight):
        pooled = opw.compressor(x, wkv, wgate, None, ape, 3, **options)
        return opw.rmsnorm_rope(pooled, weight, angles.cos(), angles.sin(), eps=0.1)

    leaves, grad = [x[0], wkv, wgate, ape, weight], torch.randn(8, 5)
    for i, analytic in enumerate(value_and_gradients(function, leaves, grad)[1:]):
        step = 2e-3 * torch.randn_like(analytic)
        up, down = (function(*leaves[:i], leaves[i] + s, *leaves[i + 1 :]) for s in (step, -step))
        assert_close(((up - down) * grad).sum() / 2, (analytic * step).sum(), rtol=2e-3, atol=3e-6)


@pytest.mark.parametrize("kind", ["compressed_sparse_attention", "heavily_compressed_attention"])
def test_the_layer_is_that_of_transformers(kind):
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
    config = v4.DeepseekV4Config(
        hidden_size=64, num_hidden_layers=1, layer_types=[kind], vocab_size=16, q_lora_rank=16,
        num_attention_heads=8, o_lora_rank=8, moe_intermediate_size=8, n_routed_experts=8,
        index_n_heads=2, rope_parameters={**yarn, "beta_fast": 32, "beta_slow": 1},
    )  # fmt: skip
    model = v4.DeepseekV4Model(config)
    theirs, seen = model.layers[0].self_attn.compressor, {}
    ratio, coff = theirs.position_bias.shape[0], theirs.position_bias.shape[1] // 512
    ours = opw.nn.Compressor(64, 512, ratio, coff)
    names = "kv_proj.weight", "gate_proj.weight", "position_bias", "kv_norm.weight"
    pairs = list(
        zip(
            (ours.wkv.weight, ours.wgate.weight, ours.ape, ours.norm.weight),
            map(theirs.get_parameter, names),
            strict=True,
        )
    )
    for mine, other in pairs:
        mine.data.copy_(other.data.normal_(0, 0.3))
    theirs.register_forward_hook(lambda _, args, out: seen.update(x=args[0], out=out[0]))
    model(torch.randint(16, (2, 300)), use_cache=False)

    got = ours(seen["x"].detach())
    want, grad = seen["out"][:, 0, : 300 // ratio], torch.randn_like(got)
    assert_within(got, want, 5e-5)
    for mine, other in pairs:
        grads = (
            torch.autograd.grad(out, p, grad, retain_graph=True)[0]
            for out, p in ((got, mine), (want, other))
        )
        assert_within(*grads, 5e-5)


# ---- Calls that continue each other ----


def in_calls(x, wkv, wgate, ape, coff, mode, calls, block_size):
    """The rows of each window, from calls over (start, length)."""
    ratio, rows = len(ape), {}
    table = ints(0) if mode > 1 else torch.randperm(x.shape[1])[None] + 1
    cache = torch.full((x.shape[1] + 1, block_size, 2 * len(wkv)), float("nan"))
    for start, length in calls:
        out = opw.compressor(
            x[:, start : start + length], wkv, wgate, cache, ape, ratio,
            state_block_table=table, start_pos=ints(start), coff=coff, cache_mode=mode,
        )  # fmt: skip
        rows.update(zip(range(start // ratio, (start + length) // ratio), out[0], strict=False))
    return torch.stack(list(rows.values()))


@given(
    st.lists(st.integers(0, 3) | st.integers(0, 40), max_size=9),
    st.integers(1, 6),
    st.integers(1, 2),
    st.integers(1, 3),
)
def test_any_split_equals_one_call(lengths, ratio, coff, mode):
    lengths = [*lengths, ratio]
    x, wkv, wgate, ape = draw(1, sum(lengths), 20, 9, ratio, coff)
    calls = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    got = in_calls(x, wkv, wgate, ape, coff, mode, calls, max(coff * ratio - 1, 1))
    assert_close(got, in_torch(x[:, : len(got) * ratio], wkv, wgate, ape, coff)[0])


def test_decoding_keeps_the_overlap():
    tensors = draw(1, 8, 32, 16, 4, 2)
    for mode in (1, 2, 3):
        assert_close(
            in_calls(*tensors, 2, mode, [(t, 1) for t in range(8)], 7), in_torch(*tensors, 2)[0]
        )


def test_mode_3_can_rewind():
    tensors = draw(1, 4, 32, 16, 4, 1)
    assert_close(in_calls(*tensors, 1, 3, [(0, 2), (2, 2), (3, 1)], 4), in_torch(*tensors, 1)[0])


@pytest.mark.parametrize("ops", [opw, opw.reference], ids=["kernel", "reference"])
def test_earlier_tokens_are_never_taken_from_block_0(ops):
    x, wkv, wgate, ape = draw(2, 8, 16, 8, 4, 1)

    def call(table, first, end):
        places = {"state_block_table": table, "start_pos": ints(first, first)}
        return ops.compressor(x[:, first:end], wkv, wgate, cache, ape, **places)

    cache, table = torch.zeros(5, 4, 16), torch.arange(4).reshape(2, 2)
    call(table, 0, 3)
    before = cache.clone()
    with pytest.raises(ValueError, match=r"sequence 0 needs its earlier token 0.* block 0"):
        call(table, 3, 8)
    assert_identical(cache, before)

    want = in_torch(x, wkv, wgate, ape, 1)
    assert_close(call(table, 4, 8), want[:, 1:])  # it needs no earlier token
    call(table + 1, 0, 3)
    assert_close(call(table + 1, 3, 8), want)


def test_the_layer_decodes_and_rewinds():
    layer, x = opw.nn.Compressor(16, 32, 4, 2, rope_dim=8), torch.randn(3, 30, 16)
    layer.ape.data.normal_()
    state = layer.new_state(3, max_rewind=3)
    rows = [layer(x[:, :9], state)]
    for t in range(9, 30):
        layer(torch.randn(3, 3, 16), state)
        state.rewind(torch.tensor(3))
        rows.append(layer(x[:, t : t + 1], state))
    assert_close(torch.cat(rows, 1), layer(x))
    with pytest.raises(ValueError, match="max_rewind"):
        state.rewind(12)
    with pytest.raises(ValueError, match="batch size"):
        layer(x[:2], state)
    assert state.position == 30


def test_a_cache_compiles_but_is_never_recomputed():
    x, wkv, wgate, ape = draw(1, 10, 16, 8, 4, 2)
    options = {"state_block_table": ints(0), "start_pos": ints(6), "coff": 2, "cache_mode": 3}
    before, grad = torch.randn(1, 8, 32), torch.randn(1, 3, 8)

    def function(x, cache):
        return opw.compressor(x, wkv, wgate, cache, ape, **options)

    results = []
    for candidate in (function, torch.compile(function, fullgraph=True)):
        cache = before.clone()
        results.append((*value_and_gradients(partial(candidate, cache=cache), [x], grad), cache))
    assert_close(*results, rtol=0, atol=0)

    layer = opw.nn.Compressor(16, 8, rope_dim=4)
    state = layer.new_state(1)
    checkpoint(layer, x.requires_grad_(), use_reentrant=False).sum().backward()
    with pytest.raises(RuntimeError, match="cannot be recomputed"):
        checkpoint(layer, x, state, use_reentrant=False).sum().backward()
    assert state.position == 10


def test_numpy_indices_may_change_before_the_backward_pass():
    x, wkv, wgate, _ = draw(1, 8, 16, 8, 4, 1)
    seqused = ints(8).numpy()
    out = opw.compressor(x.requires_grad_(), wkv, wgate, seqused=seqused)
    seqused[0] = 1
    out.sum().backward()
    assert x.grad.all()


# ---- Edges ----


def test_threads_and_seqused_do_not_change_a_bit():
    x, wkv, wgate, ape = draw(1, 4, 7168, 128, 4, 2, torch.bfloat16)
    results = []
    try:
        for threads, seqused in itertools.product((1, 2, 3), (None, ints(4))):
            opw.set_num_threads(threads)
            results.append(
                opw.compressor(
                    x[0], wkv, wgate, None, ape, cu_seqlens=ints(0, 4), seqused=seqused, coff=2
                )
            )
    finally:
        opw.set_num_threads(0)
    assert all(torch.equal(result, results[0]) for result in results)
    assert_within(
        results[0][:1], in_torch(x.double(), wkv.double(), wgate.double(), ape, 2)[0], 2**-8
    )


@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone(wanted):
    leaves, grad = list(draw(2, 8, 16, 8, 4, 2)), torch.randn(2, 2, 8)
    want = value_and_gradients(lambda *t: in_torch(*t, 2), leaves, grad)[1 + wanted]
    leaves[wanted] = leaves[wanted].clone().requires_grad_()
    cache = torch.zeros(3, 8, 32)
    out = opw.compressor(
        *leaves[:3], cache, leaves[3], state_block_table=ints(2, 1), coff=2, cache_mode=2
    )
    assert_close(torch.autograd.grad(out, leaves[wanted], grad)[0], want)
    assert cache[1:].any()
    assert not cache.requires_grad


def test_padding_is_never_read_and_numpy_works():
    x, wkv, wgate, _ = draw(2, 10, 16, 8, 4, 1, torch.bfloat16)
    x[0, 5:] = float("nan")
    operands, seqused = [to_numpy(t) for t in (x, wkv, wgate)], ints(5, 10).numpy()
    out, *saved = opw.compressor(*operands, seqused=seqused, return_saved=True)
    assert not out[0, 1:].any()
    assert not out[1, 2].any()
    out[0, 1:] = float("nan")
    grads = [
        torch.tensor(g.astype("f4"))
        for g in opw.compressor_grad(*operands, out, *saved, seqused=seqused)
    ]
    assert all(grad.isfinite().all() and grad.any() for grad in grads)
    assert not grads[0][0, 4:].any()
    assert not grads[0][1, 8:].any()


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8)])
def test_empty_input(shape):
    x, weight = torch.randn(shape, requires_grad=True), torch.randn(4, 8, requires_grad=True)
    opw.compressor(x, weight, weight).sum().backward()
    assert_identical(weight.grad, torch.zeros(4, 8))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cu_seqlens": ints(1, 6, 12)}, "must run from 0 to the 12 tokens"),
        ({"cu_seqlens": ints(0, 13, 12)}, "must not decrease"),
        ({"cu_seqlens": None}, "must be given"),
        ({"seqused": ints(6, 7)}, r"`seqused`\[1\] must be in \[0, 6\], got 7"),
        ({"seqused": ints(6)}, r"`seqused` must have shape \[B\]"),
        ({"start_pos": ints(0, -1)}, r"`start_pos`\[1\]"),
        ({"start_pos": ints(0, 3)}, "reaches position 8"),
        ({"state_block_table": ints([1, 2], [3, 5])}, r"blocks in \[0, 5\), got 5"),
        ({"state_block_table": ints([1, 2], [-1, 4])}, "got -1"),
        ({"state_block_table": ints([1, 2], [3, 2])}, "block 2"),
        ({"state_block_table": ints(1, 1), "cache_mode": 3}, "block 1"),
        ({"state_block_table": ints(1, 2), "cache_mode": 2, "coff": 2}, "at least 7 rows"),
        ({"state_cache": None, "start_pos": ints(0, 2)}, "no `state_cache`"),
        ({"cache_mode": 4}, "at most 3"),
        ({"out": torch.zeros(4, 8)}, "must have shape"),
    ],
)
@pytest.mark.parametrize("subclass", [False, True])
def test_a_refused_call_changes_nothing(change, words, subclass):
    class Tagged(torch.Tensor):
        pass

    x, wkv, wgate, ape = draw(1, 12, 8, 8, 4, 1)
    cache = torch.zeros(5, 4, 16)
    arguments = {
        "state_cache": cache,
        "state_block_table": ints([1, 2], [3, 4]),
        "cu_seqlens": ints(0, 6, 12),
    }
    with pytest.raises(ValueError, match=words):
        opw.compressor(
            x[0].as_subclass(Tagged) if subclass else x[0],
            wkv,
            wgate,
            ape=ape,
            **arguments | change,
        )
    assert not cache.any()
