"""`quantize_groups`: how good its results are, and what it does with odd weights."""

import pytest
import torch

import opwright as opw

DTYPES = torch.float32, torch.bfloat16, torch.float16
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_mode = pytest.mark.parametrize(
    "mode", [{"bits": b, "symmetric": s} for b in (4, 8) for s in (False, True)], ids=str
)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def round_trip(weight, bits=4, group_size=32, **options):
    """In float64. The kernel must have the reference's bits."""
    options |= {"bits": bits, "group_size": group_size}
    codes, scale, zero = results = opw.quantize_groups(weight, **options)
    for got, want in zip(results, opw.reference.quantize_groups(weight, **options), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert scale.dtype == weight.dtype
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    group = torch.arange(weight.shape[1]) // group_size
    return (codes[:, : len(group)].double() - zero[:, group]) * scale[:, group].double()


def plainly_rounded(weight, top):
    """Each row on the grid from its least to its largest value."""
    low, high = weight.amin(1, keepdim=True), weight.amax(1, keepdim=True)
    step = (high - low) / top
    zero = (-low / step).round()
    return (((weight / step).round() + zero).clamp(0, top) - zero) * step


@pytest.mark.parametrize("bits", [4, 8])
def test_it_beats_plain_rounding_in_every_group(bits):
    weight = randn(512, 32)
    ours = (round_trip(weight, bits) - weight).square().sum(1)
    plain = (plainly_rounded(weight, 2**bits - 1) - weight).square().sum(1)
    assert (ours <= plain * 1.001).all()
    assert ours.sum() < 0.92 * plain.sum()


@pytest.mark.parametrize("size", [32, 128, 1024])
def test_it_comes_within_a_percent_of_trying_everything(size):
    weight = randn(4096 // size, size)
    steps = torch.linspace(0.15, 0.5, 300)[:, None, None]
    grids = (((weight / steps).round().clamp(-zero, 15 - zero) * steps) for zero in range(16))
    least = torch.cat([(grid - weight).square().sum(2) for grid in grids]).amin(0)
    assert (round_trip(weight, 4, size) - weight).square().sum() < 1.01 * least.sum()


def test_importance_moves_the_error_to_other_inputs():
    weight, importance = randn(256, 70), torch.ones(70)
    importance[::32] = 100
    even, weighted = (
        (round_trip(weight, importance=h) - weight).square().mean(0) for h in (None, importance)
    )
    assert (weighted[::32] < even[::32] / 4).all()
    assert weighted @ importance.double() < 0.5 * even @ importance.double()


@pytest.mark.parametrize("value", [0.0, 1e-40, 3e38])
def test_even_importance_of_any_size_is_none(value):
    weight = randn(8, 48)
    assert torch.equal(round_trip(weight, importance=torch.full([48], value)), round_trip(weight))


@every_dtype
@every_mode
def test_zeros_constants_and_values_of_one_sign(dtype, mode):
    values = randn(40).abs()
    weight = torch.stack([values * 0, values * 0 + 0.3, values * 0 - 7, values, -values]).to(dtype)
    weight[3:, 5] = 0
    error = (round_trip(weight, **mode) - weight).abs()
    assert not error[weight == 0].any()
    assert (error[1:3] <= torch.finfo(dtype).eps * weight[1:3].abs()).all()
    steps = 2 ** (mode["bits"] - mode["symmetric"]) - 2
    assert error[3:].max() <= values.max() / steps


@every_dtype
@every_mode
def test_the_whole_range_of_the_dtype(dtype, mode):
    limits = torch.finfo(dtype)
    least = 2.0 ** (-24 if dtype == torch.float16 else -126)
    peaks = [limits.max, limits.max / 3, *(least * 1.3**power for power in range(-4, 40))]
    shape = randn(4, 32).double().clamp(-1.5, 1.5) / 1.5
    weight = torch.cat([shape * peak for peak in peaks]).to(dtype)
    got = round_trip(weight, **mode)
    assert got.to(dtype).isfinite().all()
    step = 2 * weight.double().abs().amax(1) / (2 ** mode["bits"] - 2)
    assert ((got - weight).abs().amax(1) <= 1.1 * step + least).all()
    assert opw.quantize_groups(weight * 0, **mode)[1].abs().min() == least


@every_mode
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_group_that_is_not_finite_has_the_scale_nan(bad, mode):
    weight = randn(3, 64)
    want = round_trip(weight, **mode)
    weight[1, 40], want[1, 32:] = bad, torch.nan
    torch.testing.assert_close(round_trip(weight, **mode), want, rtol=0, atol=0, equal_nan=True)


def test_symmetric_groups():
    weight = randn(16, 64)
    _, scale, zero = opw.quantize_groups(weight, symmetric=True)
    assert (zero == 8).all()
    groups = weight.view(16, 2, 32)
    assert torch.equal(scale < 0, groups.amax(2) > -groups.amin(2))
    _, scale, zero = opw.quantize_groups(weight, bits=8, symmetric=True)
    assert (zero == 128).all()
    assert (scale > 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 5}, "`bits` must be 4 or 8, got 5"),
        ({"group_size": 24}, "multiple of 16, or k = 40, got 24"),
        ({"group_size": 0}, "`group_size`"),
        ({"importance": torch.ones(39)}, "`importance`"),
        ({"importance": -torch.ones(40)}, "finite and not negative, got -1 at 0"),
        ({"importance": torch.full([40], torch.nan)}, "finite and not negative"),
        ({"importance": torch.full([40], torch.inf)}, "finite and not negative"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        opw.quantize_groups(randn(2, 40), **options)
