"""opwright.nn.MoE in one process and over several."""

import copy
import functools
import pickle
import re
import socket
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opwright as opw
from moe_ranks import LOOPBACK
from opwright.distributed import clip_grad_norm_
from support import ROOT, assert_identical, run


def assert_stands_for(block, layer):
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    state = {key: value for key, value in block.state_dict().items() if "shared" not in key}
    layer.load_state_dict(state)
    x = torch.randn(2, 9, 32, requires_grad=True)
    want = block(x) - (block.shared_experts(x) if hasattr(block, "shared_experts") else 0)
    got, names = layer(x), [name for name, _ in layer.named_parameters()]
    gradients = (
        torch.autograd.grad(out.square().sum(), [x, *map(module.get_parameter, names)])
        for out, module in ((got, layer), (want, block))
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_it_stands_for_mixtrals_block():
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralSparseMoeBlock

    config = MixtralConfig(hidden_size=32, intermediate_size=24, experts_implementation="eager")
    assert_stands_for(MixtralSparseMoeBlock(config), opw.nn.MoE(32, 24, 8))


def test_it_stands_for_deepseeks_block():
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Config, DeepseekV3MoE

    sizes = {"hidden_size": 32, "moe_intermediate_size": 24, "n_routed_experts": 16}
    routing = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
    block = DeepseekV3MoE(DeepseekV3Config(**sizes, **routing, experts_implementation="eager"))
    block.gate.e_score_correction_bias.uniform_(0, 0.2)
    groups = {"num_groups": 4, "top_groups": 2, "group_top_k": 2}
    layer = opw.nn.MoE(32, 24, 16, 3, scoring="sigmoid", scale=2.5, selection_bias=True, **groups)
    assert_stands_for(block, layer)


def test_capacity_drops_and_losses():
    layer = opw.nn.MoE(8, 4, 2, 1, capacity_factor=1.1, normalize=False)
    assert layer.capacity(100) == 55
    assert opw.nn.MoE(8, 4, 2, capacity_factor=0.5, min_capacity=8).capacity(3) == 8
    x = torch.rand(100, 8)
    layer.gate.weight.data = torch.tensor([[1.0], [-1]]).repeat(1, 8)
    out = layer(x)
    assert (layer.dropped_routes, layer.expert_count.tolist()) == (45, [100, 0])
    assert out.any(1).tolist() == [True] * 55 + [False] * 45
    logits = layer.gate(x)
    torch.testing.assert_close(layer.balance_loss, 2 * logits.softmax(1)[:, 0].mean())
    torch.testing.assert_close(layer.z_loss, logits.logsumexp(1).square().mean())
    (layer.balance_loss + layer.z_loss).backward()
    assert layer.gate.weight.grad.all()


def test_a_capacity_past_int64_drops_nothing():
    layer = opw.nn.MoE(8, 4, 2, capacity_factor=1e30)
    layer(torch.randn(5, 8))
    assert layer.dropped_routes == 0


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_the_default_dtype_is_only_that_of_the_parameters(default):
    torch.set_default_dtype(default)
    try:
        layer = opw.nn.MoE(8, 4, 2, selection_bias=True, dtype=torch.float16)
        assert layer(torch.randn(5, 8).half()).dtype == torch.float16
    finally:
        torch.set_default_dtype(torch.float32)
    assert layer.gate.e_score_correction_bias.dtype == torch.float32


def test_renormalized_weights_sum_to_the_scale():
    layer = opw.nn.MoE(
        8, 4, 4, capacity_factor=0.7, drop_policy="choice", renormalize=True, scale=3
    )
    seen = []
    layer.experts.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments[1:]))
    layer(torch.randn(50, 8))
    index, weights = seen
    assert (index < 0).any()
    torch.testing.assert_close(weights.sum(1), 3.0 * (index >= 0).any(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", ["cast", "autocast", "pickle"])
def test_routing_is_in_float32(dtype, way):
    wide = opw.nn.MoE(64, 2, 256, 8, selection_bias=True).to(dtype).float()
    wide.gate.e_score_correction_bias.uniform_(5, 5.002)
    layer, x = copy.deepcopy(wide), torch.randn(300, 64).to(dtype)
    if way == "pickle":  # whose router once was a plain linear layer
        layer.gate.__class__ = torch.nn.Linear
        layer = pickle.loads(pickle.dumps(layer))
    routes = []
    for each in (wide, layer):
        each.experts.register_forward_pre_hook(lambda _, arguments: routes.append(arguments[1:]))
    wide(x.float())
    with torch.autocast("cpu", dtype, enabled=way == "autocast"):
        assert (layer if way == "autocast" else layer.to(dtype))(x).dtype == dtype
    assert_identical(*routes)
    assert_identical((layer.balance_loss, layer.z_loss), (wide.balance_loss, wide.z_loss))


def test_a_router_that_takes_one_expert_learns_from_the_output():
    layer = opw.nn.MoE(8, 4, 4, top_k=1)
    layer(torch.randn(50, 8)).square().sum().backward()
    assert layer.gate.weight.grad.norm() > 0.1 * layer.experts.down_proj.grad.norm()


def gradients(layer, x, *terms):
    layer.zero_grad()
    x.grad = None
    sum(term.square().sum() for term in terms).backward()
    return [tensor.grad.clone() for tensor in (x, *layer.parameters())]


@pytest.mark.parametrize("policy", ["position", "choice", "weight"])
def test_padding_is_as_if_it_were_not_there(policy):
    torch.compiler.reset()
    layer = opw.nn.MoE(8, 4, 4, capacity_factor=2 / 3, drop_policy=policy, renormalize=True)
    calls = [layer, torch.compile(layer, fullgraph=True, backend="aot_eager")]
    for lengths in ([[3], [20]], [[0], [0]], [[11], [1]]):
        mask = torch.arange(20, 0, -1) <= torch.tensor(lengths)
        x = torch.randn(2, 20, 8).masked_fill(~mask[..., None], torch.nan).requires_grad_()
        want = layer(x[mask], return_statistics=True)
        want_gradients = gradients(layer, x, *want[:3])
        for call in calls[: 1 + (policy == "weight")]:
            got = call(x, mask.long(), return_statistics=True)
            assert not got.output[~mask].any()
            assert_identical(got._replace(output=got.output[mask]), want)
            torch.testing.assert_close(gradients(layer, x, *got[:3]), want_gradients)
    with pytest.raises(TypeError, match="bools or integers"):
        layer(x, mask.float())
    with pytest.raises(ValueError, match=r"`mask` must be \[2, 20\]"):
        layer(x, mask.T)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_the_losses_under_checkpointing(use_reentrant, compiles):
    torch.compiler.reset()
    layer, x = opw.nn.MoE(8, 4, 4), torch.randn(20, 8, requires_grad=True)
    want = gradients(layer, x, layer(x), layer.balance_loss, layer.z_loss)
    balance_loss = layer.balance_loss.item()
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    inner = compiled(layer) if compiles else layer

    def returned(x):
        return checkpoint(layer, x, None, True, use_reentrant=use_reentrant)[:3]

    def read_inside(x):
        return checkpoint(
            lambda x: (inner(x), layer.balance_loss, layer.z_loss), x, use_reentrant=use_reentrant
        )

    for function in (compiled(returned) if compiles else returned, read_inside):
        torch.testing.assert_close(gradients(layer, x, *function(x)), want)

    out = checkpoint(inner, x, use_reentrant=use_reentrant)
    assert layer.balance_loss.item() == balance_loss
    if use_reentrant:
        with pytest.raises(RuntimeError, match="`balance_loss` has no gradient"):
            gradients(layer, x, out, layer.balance_loss)
    else:
        torch.testing.assert_close(gradients(layer, x, out, layer.balance_loss, layer.z_loss), want)
    with torch.no_grad():
        inner(x)
    assert not layer.balance_loss.requires_grad


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputing_an_earlier_call_leaves_the_counts_of_the_last(use_reentrant):
    layer, x = opw.nn.MoE(8, 4, 4), torch.randn(20, 8, requires_grad=True)
    first = checkpoint(lambda x: layer(x).square(), x, use_reentrant=use_reentrant)
    layer(x[:3])
    first.sum().backward()
    assert layer.expert_count.sum() == 3 * 2


def test_it_behaves_as_a_module():
    layer, x = opw.nn.MoE(16, 8, 4, capacity_factor=1.0), torch.randn(2, 5, 16)
    out = layer(x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_identical(twin(x), out)
    empty = opw.nn.MoE(16, 8, 4, capacity_factor=1.0, device="meta").to_empty(device="cpu")
    empty.load_state_dict(layer.state_dict())
    assert_identical(torch.compile(empty, fullgraph=True, backend="aot_eager")(x), out)
    assert_identical(empty.z_loss, layer.z_loss)
    assert layer(x[:0]).shape == (0, 5, 16)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    assert layer.half()(x.half()).dtype == torch.float16


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_layer_follows_its_tokens_and_its_factor(dynamic):
    torch.compiler.reset()
    layer = opw.nn.MoE(8, 4, 4, renormalize=True, scale=2.5)
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for layer.capacity_factor, tokens in ((1 / 3, 30), (1 / 3, 5000), (0.9, 77)):
        x = torch.randn(tokens, 8)
        assert_identical(compiled(x), layer(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop_policy": "probs"}, "position, choice or weight"),
        ({"top_k": 5}, "at most the 4 experts"),
        ({"activation": "swish"}, "silu, gelu"),
        ({"capacity_factor": 0}, "positive or None"),
        ({"min_capacity": -1}, "at least 0"),
    ],
)
def test_mistakes_are_named_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        opw.nn.MoE(8, 4, 4, **options)


def test_several_ranks(tmp_path):
    done = run(sys.executable, ROOT / "tests/python/moe_ranks.py", tmp_path, env=LOOPBACK)
    assert done.stdout.count("passed") == 15


def test_the_example_learns():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2
    address = "--master-addr", "127.0.0.1", "--master-port", port
    done = run(*torchrun, *address, ROOT / "examples/moe_expert_parallel.py", env=LOOPBACK)
    errors = [float(error) for error in re.findall(r"error ([\d.]+)", done.stdout)]
    assert errors[-1] < 0.7 * errors[0]


def test_the_gradient_of_a_single_tensor_is_clipped():
    weight = torch.zeros(2, 2, requires_grad=True)
    weight.grad = torch.full((2, 2), 5.0)
    assert clip_grad_norm_(weight, 1.0) == 10
    torch.testing.assert_close(weight.grad, torch.full((2, 2), 0.5))
