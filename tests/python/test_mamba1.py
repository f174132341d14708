"""The Mamba-1 scan, against its recurrence in PyTorch's float64 and autograd."""

import pytest
import torch
import torch.nn.functional as F

import opwright as opw
from mamba_samples import leaves_of, mamba1


def _for_each_channel(keys, dim):
    """Any form as [b, dim, N, L], where b and L may be 1."""
    if keys.dim() == 2:
        return keys[None, :, :, None]
    keys = keys if keys.dim() == 4 else keys[:, None]
    return keys.repeat_interleave(dim // keys.shape[1], 1)


def recurrence(u, delta, A, B, C, D, z, delta_bias, delta_softplus, initial_state, seq_idx=None):
    b, dim, L = u.shape
    dt = delta + delta_bias[:, None]
    dt = F.softplus(dt) if delta_softplus else dt
    B, C = (_for_each_channel(keys, dim).expand(b, dim, -1, L) for keys in (B, C))
    ids = F.pad(torch.zeros(b, L) if seq_idx is None else seq_idx, (1, 0))
    h, ys = initial_state, []
    for t in range(L):
        h = h * (ids[:, t] == ids[:, t + 1])[:, None, None]
        h = torch.exp(dt[..., t, None] * A) * h + (dt[..., t] * u[..., t])[..., None] * B[..., t]
        ys.append((h * C[..., t]).sum(-1))
    return (torch.stack(ys, -1) + D[:, None] * u) * F.silu(z), h


def _assert_close(got, want, name=""):
    assert (got - want).abs().max() <= 2e-5 * want.abs().max(), name


def _check_with_gradients(inputs):
    leaves = leaves_of(inputs)
    wide = leaves_of({name: leaf.detach().double() for name, leaf in leaves.items()})
    got, want = opw.selective_scan_fn(**inputs, return_last_state=True), recurrence(**inputs | wide)
    weights = [torch.randn(result.shape) for result in got]
    got += torch.autograd.grad(got, list(leaves.values()), weights)
    want += torch.autograd.grad(want, list(wide.values()), [w.double() for w in weights])
    for name, ours, theirs in zip(("out", "last_state", *leaves), got, want, strict=True):
        _assert_close(ours, theirs, name)


def _with_state(b, L, dim=20, N=6):
    torch.manual_seed(L)
    return mamba1(b, L, dim, N) | {"initial_state": torch.randn(b, dim, N)}


_FORMS = {"shared": (2, 6, 70), "two": (2, 2, 6, 70), "three": (2, 3, 6, 70), "constant": (60, 6)}


@pytest.mark.parametrize(
    ("B", "C"),
    [("shared", "shared"), ("two", "three"), ("constant", "two"), ("shared", "constant")],
)
def test_each_form_of_the_keys_has_autograds_gradients(B, C):
    inputs = _with_state(2, 70, dim=60)
    _check_with_gradients(inputs | {"B": torch.randn(_FORMS[B]), "C": torch.randn(_FORMS[C])})


def test_wide_layers_sum_the_gradients_of_the_keys_over_blocks_of_channels():
    inputs = _with_state(1, 70, dim=2100, N=3)
    inputs |= {name: inputs[name].mT.contiguous().mT for name in ("u", "z", "B")}
    _check_with_gradients(inputs)


def test_packed_sequences_may_begin_on_either_side_of_a_chunks_edge():
    ids = torch.stack(
        [
            (torch.arange(130)[:, None] >= torch.tensor(starts)).sum(1)
            for starts in ([63, 64, 65], [0, 5, 128])
        ]
    )
    _check_with_gradients(_with_state(2, 130) | {"seq_idx": ids})


@pytest.mark.parametrize("rate", [1e-4, 1e4])
def test_very_slow_and_very_fast_decays_stay_accurate(rate):
    inputs = _with_state(1, 300)
    _check_with_gradients(inputs | {"A": inputs["A"] * rate, "delta": inputs["delta"] * 4 - 4})


def test_a_nan_reaches_no_earlier_token_and_no_other_sequence():
    inputs = mamba1(1, 40) | {"seq_idx": (torch.arange(40) >= 30).int()[None]}
    clean = opw.selective_scan_fn(**inputs)
    inputs["delta"][0, 3, 20] = torch.nan
    out = opw.selective_scan_fn(**inputs)
    clean[0, 3, 20:30] = torch.nan
    torch.testing.assert_close(out, clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("N", [6, 16])
def test_the_step_continues_the_scan(N):
    inputs = _with_state(2, 9, N=N)
    want, want_state = opw.selective_scan_fn(**inputs, return_last_state=True)
    u, delta, B, C, z = (inputs[name] for name in ("u", "delta", "B", "C", "z"))
    A, D, bias, state = (inputs[name] for name in ("A", "D", "delta_bias", "initial_state"))
    for t in range(9):
        out = opw.selective_state_update(
            state, u[..., t], delta[..., t], A, B[..., t], C[..., t], D, z[..., t], bias, True
        )
        _assert_close(out, want[..., t])
    _assert_close(state, want_state)


def test_upstreams_positional_call_keeps_the_layout_and_dtype_of_u():
    inputs = mamba1(2, 7)
    u = inputs["u"].mT.contiguous().mT.bfloat16()
    rest = [inputs[name] for name in ("delta", "A", "B", "C", "D", "z", "delta_bias")]
    out, state = opw.selective_scan_fn(u, *rest, True, True)
    assert (out.dtype, out.stride(), state.dtype) == (u.dtype, u.stride(), torch.float32)
    assert torch.equal(out, opw.selective_scan_fn(u.float(), *rest, True).bfloat16())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"A": torch.ones(20, 6, dtype=torch.complex64)}, TypeError, "`A`.*complex64"),
        ({"B": torch.ones(2, 7, 6)}, ValueError, r"`B` must have shape \[b, N, L\]"),
        ({"C": torch.ones(2, 3, 6, 7)}, ValueError, "3 groups of `C` must divide the 20 channels"),
        ({"C": torch.ones(6)}, ValueError, r"\[b, N, L\], \[b, G, N, L\] or \[dim, N\]"),
        ({"seq_idx": torch.arange(14, 0, -1).view(2, 7)}, ValueError, "`seq_idx`"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        opw.selective_scan_fn(**mamba1(2, 7) | change)
