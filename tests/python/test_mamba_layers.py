import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

import opwright as opw
from bench import mamba_in_torch
from support import ROOT, run

SIZES = {"d_model": 16, "d_state": 8, "headdim": 8}
every_layer = pytest.mark.parametrize(
    ("kind", "options"),
    [
        (opw.nn.Mamba2, {"ngroups": 2}),
        (opw.nn.Mamba2, {"dt_limit": (0.02, 0.05), "d_conv": 2}),
        (opw.nn.Mamba3, {"is_outproj_norm": True, "rope_fraction": 1}),
        (opw.nn.Mamba3, {"is_mimo": True, "ngroups": 2}),
    ],
)


def make(kind, **options):
    layer = kind(**SIZES, **options)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
    return layer


def test_mamba2_loads_and_matches_a_transformers_mixer():
    config = Mamba2Config(
        hidden_size=16, state_size=8, head_dim=8, num_heads=4, n_groups=1, chunk_size=16
    )
    ours, theirs, u = make(opw.nn.Mamba2), Mamba2Mixer(config, 0), torch.randn(2, 70, 16)
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(u), theirs(u), rtol=0, atol=2e-5)
    for layer in (ours, theirs):
        layer(u).square().mean().backward()
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(
            parameter.grad, theirs.get_parameter(name).grad, rtol=1e-4, atol=1e-6
        )


def test_mamba3_follows_its_definition():
    layer, u = make(opw.nn.Mamba3, is_mimo=True, mimo_rank=2), 3 * torch.randn(2, 64, 16)
    z, x, K, Q, dt, A, trap, angles = layer.in_proj(u).split([32, 32, 16, 16, 4, 4, 4, 2], -1)
    step = F.softplus(dt + layer.dt_bias)
    y = mamba_in_torch.mamba3(
        Q=layer.C_norm(Q.view(2, 64, 2, 1, 8)),
        K=layer.B_norm(K.view(2, 64, 2, 1, 8)),
        V=x.view(2, 64, 4, 8),
        Z=z.view(2, 64, 4, 8),
        ADT=(-torch.where(A >= 0, 1 + A, 1 / (1 - A)) * step).mT,
        DT=step.mT,
        Trap=trap.mT,
        Angles=angles[:, :, None].expand(-1, -1, 4, -1),
        Q_bias=layer.C_bias,
        K_bias=layer.B_bias,
        D=layer.D,
        MIMO_V=layer.mimo_x,
        MIMO_Z=layer.mimo_z,
        MIMO_Out=layer.mimo_o,
    )
    torch.testing.assert_close(layer(u), layer.out_proj(y.flatten(2)), rtol=0, atol=1e-4)


@every_layer
@pytest.mark.parametrize("trains", [False, True])
def test_any_split_into_calls_equals_one_call(kind, options, trains):
    layer, u = make(kind, **options), torch.randn(2, 60, 16)
    state = layer.new_state(2)
    with torch.set_grad_enabled(trains):
        pieces = [layer(piece, state) for piece in u.split([1, 1, 40, 1, 0, 2, 1, 14], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), layer(u), rtol=0, atol=2e-5)
    if trains:
        torch.cat(pieces, 1).sum().backward()
        assert all(parameter.grad.abs().sum() > 0 for parameter in layer.parameters())


@every_layer
def test_packed_rows_equal_separate_calls(kind, options):
    layer, u = make(kind, **options), torch.randn(1, 12, 16)
    packing = {"cu_seqlens": torch.tensor([0, 5, 12])}
    if kind is opw.nn.Mamba2:
        packing = {"seq_idx": (torch.arange(12)[None] >= 5).int()}
    want = torch.cat([layer(u[:, :5]), layer(u[:, 5:])], 1)
    torch.testing.assert_close(layer(u, **packing), want, rtol=0, atol=2e-5)


@every_layer
def test_half_precision_autocast_and_compiling(kind, options):
    layer, u = make(kind, **options), torch.randn(2, 20, 16)
    want = layer(u)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(u), want)
    with torch.autocast("cpu"):
        mixed = layer(u)
    narrow = copy.deepcopy(layer).bfloat16()
    with torch.no_grad():
        state = narrow.new_state(2)
        decoded = torch.cat([narrow(token, state) for token in u.bfloat16().split(1, 1)], 1)
    for got in (mixed, decoded):
        assert got.dtype == torch.bfloat16
        torch.testing.assert_close(got.float(), want, rtol=0, atol=0.05 * want.abs().max().item())


@pytest.mark.parametrize("way", ["cast", "autocast", "steps"])
def test_a_scan_past_the_range_of_float16_is_normalized_first(way):
    layer, u = opw.nn.Mamba2(16, 64, headdim=8), torch.randn(1, 96, 16)
    with torch.no_grad():
        layer.conv1d.bias.fill_(6)
        layer.dt_bias.fill_(-1)
        layer.A_log[0] = -8
        want, state = layer(u), layer.new_state(1)
        if way == "autocast":
            with torch.autocast("cpu", torch.float16):
                got = layer(u)
        else:
            pieces = u.half().split(1 if way == "steps" else 96, 1)
            got = torch.cat([layer.half()(piece, state) for piece in pieces], 1)
    assert got.dtype == torch.float16
    assert (got - want).norm() < 5e-3 * want.norm()


@every_layer
def test_a_refused_call_leaves_the_state(kind, options):
    layer = make(kind, **options)
    state, u = layer.new_state(1), torch.randn(1, 3, 16)
    bad = {"seq_idx": torch.tensor([[1, 0, 0]])}
    if kind is opw.nn.Mamba3:
        bad = {"cu_seqlens": torch.tensor([0, 2])}
    with pytest.raises(ValueError, match=next(iter(bad))):
        layer(u, state, **bad)
    with pytest.raises(ValueError, match="another batch size"):
        layer(torch.randn(2, 1, 16), state)
    with pytest.raises(ValueError, match=r"must be \[b, S, 16\]"):
        layer(u[0], state)
    with pytest.raises(TypeError, match="must come from new_state, got Tensor"):
        layer(u, torch.tensor([0, 3]))
    torch.testing.assert_close(layer(u, state), layer(u))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (opw.nn.Mamba2, {"d_conv": 0}),
        (opw.nn.Mamba2, {"ngroups": 3}),
        (opw.nn.Mamba3, {"rope_fraction": 0.25}),
        (opw.nn.Mamba3, {"mimo_rank": 0, "is_mimo": True}),
    ],
)
def test_bad_sizes_are_refused_at_construction(kind, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kind(**SIZES, **options)


def test_the_example_learns_and_samples(tmp_path):
    example, text = ROOT / "examples/mamba3_language_model.py", tmp_path / "text.txt"
    text.write_text("one two three four five. " * 100)
    done = run(sys.executable, example, text, "--steps", 30, "--prompt", "one two", "--length", 20)
    assert "one two three four" in done.stdout
    assert "No such file" in run(sys.executable, example, tmp_path / "none", expect=2).stderr
