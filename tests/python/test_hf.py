"""accelerate and restore, without quantizing."""

import copy
import inspect
import io
import pickle
import sys
from functools import partial

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from hf_models import (
    COMPRESSOR,
    DENSE,
    FUSES_COMPRESSORS,
    MAMBA,
    MOE,
    logits,
    relative_error,
    tiny,
    tokens,
)
from opwright import hf
from opwright.hf.layers import _amx, _linear
from support import assert_identical

pytestmark = pytest.mark.usefixtures("module_path")

every_model = pytest.mark.parametrize("kind", [*MAMBA, *MOE, *COMPRESSOR])

_OLD_COMPRESSORS = {
    f"model.layers.{name}": "its kernel needs transformers 5.26 or newer"
    for name in (
        "0.self_attn.compressor",
        "0.self_attn.compressor.indexer",
        "1.self_attn.compressor",
    )
}


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "opwright":
            self.seen.append(op.name().removeprefix("opwright::"))
        return op(*args, **(kwargs or {}))


def pair(kind, **changes):
    theirs, ours = tiny(kind, **changes), tiny(kind, **changes)
    summary = hf.accelerate(ours)
    assert summary.left == (
        _OLD_COMPRESSORS if kind in COMPRESSOR and not FUSES_COMPRESSORS else {}
    )
    return ours, theirs


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)


def generate(model, ids, **options):
    return model.generate(
        ids,
        max_new_tokens=14,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )


def continue_with(model, cache, ids, places):
    takes = inspect.signature(model.forward).parameters
    name = next(name for name in ("cache", "cache_params", "past_key_values") if name in takes)
    options = {name: cache, "position_ids": places.expand(len(ids), -1), "use_cache": True}
    return model(ids[:, places], **options).logits


def as_one_row(norm, x, gate):
    return norm(x.flatten(0, 1)[None], gate.flatten(0, 1)[None]).view_as(x)


@every_model
def test_logits_and_padded_generation(kind):
    ours, theirs = pair(kind)
    if kind == "falcon_h1":  # in 5.17 its norm drops the axis of one token, which breaks a batch
        for layer in theirs.model.layers:
            layer.mamba.norm.forward = partial(as_one_row, layer.mamba.norm.forward)
    assert_close(logits(ours), logits(theirs))
    assert_close(logits(ours, use_cache=False), logits(theirs, use_cache=False))
    for length in (2, 13):
        ids = tokens(3, length)
        mask = torch.arange(length) >= torch.tensor([[0], [length // 2], [length - 1]])
        got, want = (
            generate(model, ids * mask, attention_mask=mask.long()) for model in (ours, theirs)
        )
        assert_identical(got.sequences, want.sequences)
        assert_close(got.logits, want.logits)


@every_model
def test_our_kernels_run_in_prefill_decoding_and_training(kind):
    model = pair(kind)[0]
    prefill, decoding = {"moe_experts"}, {"moe_experts"}
    if kind in MAMBA:
        prefill = {"mamba_chunk_scan_combined", "causal_conv1d_fn", "rmsnorm_gated"}
        decoding = {"selective_state_update", "causal_conv1d_update", "rmsnorm_gated"}
    with OurOps() as generating:
        model.generate(tokens(), max_new_tokens=2, do_sample=False)
    with OurOps() as training:
        model.train()(tokens(), labels=tokens()).loss.backward()
    assert set(generating.seen) >= prefill | decoding
    assert set(training.seen) >= {f"{name}_grad" for name in prefill}
    if kind in COMPRESSOR and FUSES_COMPRESSORS:  # two compressors and an indexer
        assert (generating.seen.count("compressor"), training.seen.count("compressor")) == (6, 3)
        assert "compressor_grad" in training.seen


@every_model
def test_twenty_training_steps_give_the_same_losses(kind):
    def losses(model):
        optimizer = torch.optim.SGD(model.train().parameters(), lr=0.02)
        for step in range(20):
            loss = model(tokens(2, 12 + step), labels=tokens(2, 12 + step)).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours, theirs = pair(kind)
    assert list(losses(ours)) == pytest.approx(list(losses(theirs)), abs=1e-4)


@pytest.mark.parametrize("kind", ["mamba2", "bamba", "deepseek_v4"])
@pytest.mark.parametrize("with_grad", [False, True])
def test_a_cache_continues_in_pieces_and_after_restore(kind, with_grad):
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        for index, places in enumerate(torch.arange(40).split([3, 1, 9, 1, 1, 14, 11])):
            if index == 6:
                hf.restore(model)
            with torch.set_grad_enabled(with_grad):
                yield continue_with(model, cache, tokens(2, 40), places)

    ours, theirs = pair(kind)
    got = torch.cat(list(run(ours)), 1)
    assert_close(got, torch.cat(list(run(theirs)), 1))
    assert_close(got, logits(theirs, tokens(2, 40)))


@every_model
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(kind, use_reentrant):
    ours, theirs = pair(kind)
    for model in (ours, theirs):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        model.train()(tokens(), labels=tokens()).loss.backward()
    for got, want in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(got.grad, want.grad)


def loud(kind):
    """A model whose norms, scans, experts and compressors meet values that float16 cannot square.
    It chooses all experts and keys, so that no rounding flips a choice."""
    changes = (
        {"num_experts_per_tok": 4} if hasattr(tiny(kind).config, "num_experts_per_tok") else {}
    )
    model = tiny(kind, **changes, **({"index_topk": 64} if kind in COMPRESSOR else {}))
    for name, parameter in model.named_parameters():
        if name.endswith("conv1d.bias"):
            parameter.data.fill_(8)
        elif name.endswith("dt_bias"):
            parameter.data.fill_(1)
        elif name.endswith("A_log"):
            parameter.data[0] = -8  # a head that forgets nothing, and passes 65504
        elif name.endswith(("experts.gate_up_proj", "experts.up_proj")):
            parameter.data *= 40
        elif name.endswith(("compressor.kv_proj.weight", "indexer.kv_proj.weight")):
            parameter.data *= 3000
        elif name.endswith("out_proj.weight"):
            parameter.data *= 1000
    return model


@pytest.mark.parametrize("kind", [*MAMBA, *MOE, *COMPRESSOR, *DENSE])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_near_to_float32_as_in_transformers(kind, dtype):
    def logits_and_gradients(model):
        out = model(ids, labels=ids, use_cache=False)
        (256 * out.loss).backward()
        gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        return out.logits.detach(), torch.cat(gradients)

    ids, theirs = tokens(1, 96), loud(kind).to(dtype)
    ours, wide = copy.deepcopy(theirs), copy.deepcopy(theirs).float()
    hf.accelerate(ours)
    got, narrow, want = map(logits_and_gradients, (ours, theirs, wide))
    for mine, other, right in zip(got, narrow, want, strict=True):
        assert relative_error(mine, right) < 1.5 * relative_error(other, right)

    cache = transformers.DynamicCache(config=ours.config)
    with torch.no_grad():
        pieces = torch.arange(96).split([70, 14] + [1] * 12)
        decoded = torch.cat([continue_with(ours, cache, ids, places) for places in pieces], 1)
    error, theirs_error = (relative_error(x[:, 70:], want[0][:, 70:]) for x in (decoded, narrow[0]))
    assert error < 1.5 * theirs_error


@pytest.mark.parametrize("kind", ["mamba2", "mixtral", "deepseek_v4"])
def test_autocast_and_a_later_cast(kind):
    ours, theirs = pair(kind)
    want = logits(theirs)
    with torch.autocast("cpu"):
        assert relative_error(logits(ours), want) < 2 * relative_error(logits(theirs), want)
    got, narrow = (logits(model.bfloat16()) for model in (ours, theirs))
    assert got.dtype == narrow.dtype
    assert relative_error(got, want) < 2 * relative_error(narrow, want)


@every_model
def test_only_that_model_changes_and_restore_undoes_it(kind, tmp_path):
    model = tiny(kind)
    other, want = type(model)(model.config).eval(), logits(model)
    other.load_state_dict(model.state_dict())
    classes = [type(module) for module in model.modules()]
    source = vars(sys.modules[type(model).__module__])
    functions, seed = dict(source), torch.get_rng_state()

    assert hf.accelerate(model) == hf.accelerate(model)
    assert source == functions
    assert torch.equal(torch.get_rng_state(), seed)
    with OurOps() as ops:
        assert_identical(logits(other), want)
    assert not ops.seen

    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    assert_close(logits(type(model).from_pretrained(tmp_path)), want)
    assert hf.restore(model).replaced
    assert [type(module) for module in model.modules()] == classes
    assert_identical(logits(model), want)


@pytest.mark.parametrize("kind", ["mamba2", "mixtral", "deepseek_v4"])
def test_copies_and_pickles_stay_accelerated(kind):
    model, file = pair(kind)[0], io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert_identical(logits(twin), logits(model))
        assert hf.restore(twin).replaced.keys() == hf.accelerate(model).replaced.keys()


@pytest.mark.skipif(FUSES_COMPRESSORS, reason="needs a transformers older than 5.26")
def test_a_pickled_compressor_of_an_older_transformers_runs_its_own_code():
    class AsReleased(pickle.Pickler):
        def reducer_override(self, value):
            if type(value).__name__.endswith(("Compressor", "Indexer")):
                return hf._rebuild, ("compressor", type(value)), vars(value) | {"_opwright": {}}
            return NotImplemented

    model, file = tiny("deepseek_v4"), io.BytesIO()
    AsReleased(file).dump(model)
    with pytest.warns(UserWarning, match="no longer accelerated: its kernel needs transformers"):
        twin = pickle.loads(file.getvalue())
    assert_identical(logits(twin), logits(model))
    assert hf.accelerate(twin).left == _OLD_COMPRESSORS


@pytest.mark.parametrize("kind", ["mamba2", "mixtral"])
def test_it_compiles(kind):
    model = pair(kind)[0]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(logits(compiled, use_cache=False), logits(model))


def test_a_model_converted_later_runs_its_own_code():
    ours, theirs = pair("bamba")
    assert_identical(logits(ours.double()), logits(theirs.double()))
    assert "float64" in str(hf.accelerate(theirs))


@pytest.mark.parametrize("activation", ["gelu", "relu", "tanh"])
def test_any_activation(activation):
    for kind in ("mamba2", "mixtral"):
        ours, theirs = pair(kind, hidden_act=activation)
        assert_close(*(generate(model, tokens()).logits for model in (ours, theirs)))
    is_fused = hf.accelerate(ours).replaced["model.layers.0.mlp.experts"] == "experts"
    assert is_fused == (activation != "tanh")


def test_gpt_oss_clamps():
    ours, theirs = (model.model.layers[0].mlp.experts for model in pair("gpt_oss"))
    routes = 40 * torch.randn(9, 32), torch.randint(0, 4, (9, 1)), torch.rand(9, 1)
    assert relative_error(ours(*routes), theirs(*routes)) < 1e-5


def test_unknown_code_is_left_alone_and_reported(monkeypatch):
    model = tiny("granitemoehybrid")
    layer, source = model.model.layers[0], sys.modules[type(model).__module__]
    scan = source.mamba2_chunk_scan
    monkeypatch.setattr(source, "mamba2_chunk_scan", lambda x, *a, **k: scan(2 * x, *a, **k))
    for module in (layer.mamba.norm, layer.block_sparse_moe.experts):
        forward = type(module).forward
        members = {
            "forward": lambda self, *arguments, forward=forward: 2 * forward(self, *arguments)
        }
        module.__class__ = type(type(module).__name__, (type(module),), members)
    want, summary = logits(model), hf.accelerate(model)
    assert summary.left.keys() == {
        f"model.layers.0.{name}" for name in ("mamba", "mamba.norm", "block_sparse_moe.experts")
    }
    assert "`mamba2_chunk_scan` is not the one that we know" in str(summary)
    assert_close(logits(model), want)


def test_a_hooked_projection_of_a_compressor_still_runs():
    models = pair("deepseek_v4")
    for model in models:
        model.model.layers[0].self_attn.compressor.kv_proj.register_forward_hook(lambda m, x, y: -y)
    assert_close(*map(logits, models))


@pytest.mark.skipif(not FUSES_COMPRESSORS, reason="needs transformers 5.26")
def test_compressors_leave_prompts_to_amx_and_decode_after_it(monkeypatch):
    monkeypatch.setattr(_amx, "_DTYPES", {torch.float32})
    ours, theirs = pair("deepseek_v4")
    with OurOps() as ops:
        got = generate(ours, tokens())
    assert ops.seen.count("compressor") == 3 * 13  # for each new token but the first
    assert_close(got.logits, generate(theirs, tokens()).logits)


def test_a_model_with_nothing_for_us_stays_exactly_as_it_is():
    model = torch.nn.Sequential(torch.nn.Linear(300, 500), NewGELUActivation()).requires_grad_(
        False
    )
    x = torch.randn(2, 300)
    want = model(x)
    assert str(hf.accelerate(model)) == "Replaced nothing."
    assert_identical(model(x), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_linear_layers_come_along(dtype):
    layers = torch.nn.Linear(300, 500), Conv1D(400, 500), torch.nn.Linear(400, 333, False)
    model = torch.nn.Sequential(torch.nn.PReLU(), *layers).to(dtype)
    torch.nn.init.normal_(model[2].bias)
    inputs = [torch.randn(*shape, 300, dtype=dtype) for shape in [(), (1, 1), (2, 3), (3, 40)]]
    wanted = [model(x) for x in inputs]
    hf.accelerate(model)
    for x, want in zip(inputs, wanted, strict=True):
        assert_identical(model(x), want)
        with torch.no_grad(), OurOps() as ops:
            assert relative_error(model(x), want) < 4 * torch.finfo(dtype).eps
        assert len(x) == 3 or ops.seen.count("linear") == 3
    assert len(hf.accelerate(model, "w8a8").replaced) == 4
    assert model[1].weight.dtype == torch.int8


@pytest.mark.parametrize(("rows", "calls"), [(50, 1), (51, 0)])
def test_linear_layers_leave_many_rows_to_torch(rows, calls, monkeypatch):
    monkeypatch.setitem(_linear._MAX_ROWS, torch.float32, 50)
    model = torch.nn.Sequential(torch.nn.PReLU(), torch.nn.Linear(300, 500))
    x = torch.randn(rows, 300)
    want = model(x)
    hf.accelerate(model)
    with torch.no_grad(), OurOps() as ops:
        assert relative_error(model(x), want) < 4 * torch.finfo(x.dtype).eps
    assert ops.seen.count("linear") == calls


@pytest.mark.parametrize(("most_rows", "calls"), [(50, 1), (8, 0)])
def test_a_large_layer_keeps_many_rows_where_torch_is_slow(most_rows, calls, monkeypatch):
    monkeypatch.setitem(_linear._MAX_ROWS, torch.float32, most_rows)
    model = torch.nn.Sequential(torch.nn.PReLU(), torch.nn.Linear(2048, 2048))
    hf.accelerate(model)
    with torch.no_grad(), OurOps() as ops:
        model(torch.randn(51, 2048))
    assert ops.seen.count("linear") == calls


def test_a_frozen_linear_layer_passes_gradients_of_any_order_on_our_kernel():
    model = torch.nn.Sequential(torch.nn.PReLU(), torch.nn.Linear(300, 500)).requires_grad_(False)
    x = torch.randn(3, 300, requires_grad=True)

    def derivatives():
        [first] = torch.autograd.grad(model[1](x).square().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    want = derivatives()
    hf.accelerate(model)
    with OurOps() as ops:
        torch.testing.assert_close(derivatives(), want, rtol=1e-4, atol=1e-4)
    assert ops.seen == ["linear"] * 4


def test_prelu():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 1), torch.nn.PReLU(5), torch.nn.PReLU())
    torch.nn.init.normal_(model[1].weight)
    x = torch.randn(2, 3, 4, 4)
    want = model(x)
    assert str(hf.accelerate(model)) == "Replaced:\n    2 x *  PReLU"
    with OurOps() as ops:
        assert_identical(model(x), want)
    assert ops.seen == ["prelu"] * 2


@pytest.mark.parametrize("quantize", [None, "w8a8"])
def test_experts_keep_their_range_under_autocast(quantize):
    experts = tiny("mixtral").model.layers[0].mlp.experts
    routes = torch.randn(5, 32) * 1e5, torch.rand(5, 4).topk(2).indices, torch.rand(5, 2)
    want = experts(*routes)
    hf.accelerate(torch.nn.Sequential(experts), quantize)
    with torch.autocast("cpu", torch.float16):
        assert relative_error(experts(*routes), want) < 0.03
