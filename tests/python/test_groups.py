"""The ops on low-bit weights, against the formula for w in plain torch."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import opwright as opw
from support import assert_identical

FP4 = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], dtype=torch.int8)
E4M3 = torch.float8_e4m3fn


def random_bytes(*shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8)


def random_e4m3(*shape):
    return random_bytes(*shape, below=127) | random_bytes(*shape, below=2) << 7


def draw(n, k, kind="u4", group_size=32, scale=torch.float32, parts=()):
    """The arguments of pack_groups."""
    groups, width = -(-k // group_size), -(-k // 2) if kind == "u4" else k
    codes = random_e4m3(n, k) if kind == "e4m3" else random_bytes(n, width)
    if kind == "u4" and k % 2:
        codes[:, -1] &= 15
    optional = {
        "zero": random_bytes(n, groups, below=16 if kind == "u4" else 256),
        "table": FP4,
        "channel_scale": torch.randn(n),
        "order": torch.randperm(k, dtype=torch.int32),
    }
    scales = random_e4m3(n, groups) if scale == E4M3 else (torch.randn(n, groups) / 50).to(scale)
    return {
        "codes": codes,
        "scale": scales,
        **{name: tensor if name in parts else None for name, tensor in optional.items()},
        "kind": kind,
        "group_size": group_size,
        "in_features": k,
        "scale_kind": "e4m3" if scale == E4M3 else "float",
    }


def weight_of(codes, scale, zero, table, channel_scale, order, kind, group_size, in_features, **_):
    def spread(per_group):
        return per_group.float().repeat_interleave(group_size, 1)[:, :in_features]

    if kind == "u4":
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)[:, :in_features]
    if kind == "e4m3":
        values = codes.view(E4M3).float()
    elif table is not None:
        values = table[codes.long()].float()
    else:
        values = codes.float() - ({"u4": 8, "u8": 128}[kind] if zero is None else spread(zero))
    w = values * spread(scale.view(E4M3) if scale.dtype == torch.uint8 else scale)
    w = w if channel_scale is None else w * channel_scale[:, None]
    return w if order is None else w[:, order.argsort()]


FORMATS = {
    "symmetric": (37, 160, "u4", 32, torch.bfloat16),
    "gptq": (16, 576, "u4", 128, torch.float16, ("zero", "order")),
    "odd": (5, 1101, "u4", 48, torch.float32, ("zero",)),
    "one group": (20, 33, "u4", 33),
    "large group": (3, 40, "u8", 256, torch.float32, ("zero", "channel_scale", "order")),
    "u8": (33, 300, "u8", 64, torch.bfloat16),
    "nvfp4": (50, 208, "u4", 16, E4M3, ("table", "channel_scale")),
    "fp8": (35, 300, "e4m3", 128),
}
every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS.keys())


@every_format
def test_packing_changes_no_value_at_any_strides(form):
    given = draw(*form)
    packed = opw.pack_groups(**given)
    assert_identical(packed, opw.reference.pack_groups(**given))
    back = opw.unpack_groups(packed)
    assert back.keys() == given.keys()
    for name, value in given.items():
        assert torch.equal(back[name], value) if torch.is_tensor(value) else back[name] == value

    def changed(change):
        return {name: change(it) if torch.is_tensor(it) else it for name, it in given.items()}

    strided = changed(lambda tensor: torch.stack([tensor.t()] * 2, -1)[..., 1].t())
    assert_identical(opw.pack_groups(**strided), packed)
    without_data = changed(lambda tensor: tensor.to("meta"))
    assert torch.ops.opwright.pack_groups(**without_data).shape == packed.shape


@every_format
def test_lookups_products_and_gradients_use_that_weight(form):
    given = draw(*form)
    packed, w = opw.pack_groups(**given), weight_of(**given)
    n, k = w.shape
    assert torch.equal(opw.group_embedding(torch.arange(n), packed, embedding_dim=k), w)
    x, bias = torch.randn(2, 9, k, requires_grad=True), torch.randn(n, requires_grad=True)
    want = torch.nn.functional.linear(x, w, bias)
    for activations, share in ("float", 1e-5), ("int8", 0.02):
        got = opw.group_linear(x, packed, bias, activations)
        assert (got - want).norm() <= share * want.norm()
        grads = (torch.autograd.grad(y, (x, bias), want, retain_graph=True) for y in (got, want))
        for ours, theirs in zip(*grads, strict=True):
            assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize(("group_size", "block"), [(48, 16), (96, 32), (256, 128), (200, 128)])
def test_the_integer_path_quantizes_blocks_and_rounds_as_documented(group_size, block):
    given = draw(7, 200, "u8", group_size, parts=("zero", "channel_scale"))
    x, bias, total = torch.randn(3, 200), torch.randn(7), torch.zeros(3, 7)
    for first in range(0, 200, block):
        q, a = opw.quantize_per_token(x[:, first : first + block])
        group = first // group_size
        levels = given["codes"][:, first : first + block].long() - given["zero"][:, group, None]
        scaled = (q.long() @ levels.T).float() * given["scale"][:, group]
        total = (scaled.double() * a[:, None] + total).float()
    got = opw.group_linear(x, opw.pack_groups(**given), bias)
    assert torch.equal(got, total * given["channel_scale"] + bias)


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize("activations", ["int8", "float"])
def test_a_row_that_is_not_finite_spoils_only_itself(rows, activations):
    packed, x, bias = opw.pack_groups(**draw(20, 100)), torch.randn(rows, 100), torch.randn(20)
    want = opw.group_linear(x, packed, bias, activations)
    x[0, 99], x[1, 0], x[2] = torch.nan, torch.inf, 0
    got = opw.group_linear(x, packed, bias, activations)
    assert not got[:2].isfinite().any()
    assert torch.equal(got[2], bias)
    assert torch.equal(got[3:], want[3:])


def test_a_float8_tensor_is_refused_by_its_name():
    codes = torch.zeros(1, 16, dtype=torch.float8_e4m3fn)
    with pytest.raises((TypeError, ValueError), match="must be uint8, got float8_e4m3fn"):
        opw.pack_groups(codes, torch.ones(1, 1), kind="e4m3", group_size=16)


def test_a_scaled_embedding_has_the_bits_of_a_float_one():
    given, ids = draw(20, 70), torch.randint(20, (2, 9))
    got = opw.group_embedding(
        ids, opw.pack_groups(**given), embedding_dim=70, out_dtype=torch.bfloat16, scale=11.3125
    )
    assert_identical(got, weight_of(**given).bfloat16()[ids] * 11.3125)


@pytest.mark.parametrize(("activations", "share"), [("float", 1e-5), ("int8", 0.03)])
def test_experts_of_different_formats_match_their_float_weights(activations, share):
    def stacks(n, k):
        experts = [
            draw(n, k, "u4", 32, torch.bfloat16),
            draw(n, k, "u4", 32, torch.float16, ("table",)),
            draw(n, k, "u4", 32, torch.float16),
        ]
        packed = torch.stack([opw.pack_groups(**expert) for expert in experts])
        return packed, torch.stack([weight_of(**expert) for expert in experts])

    leaves = [torch.randn(shape, requires_grad=True) for shape in [(30, 80), (30, 2), (3, 96)]]
    x, route_weights, bias = leaves
    index, out_grad = torch.randint(-1, 3, (30, 2)), torch.randn(30, 80)
    packed, floats = zip(stacks(96, 80), stacks(80, 48), strict=True)
    options = {"gate_up_bias": bias, "gate_layout": "interleaved", "alpha": 1.702, "up_offset": 1}
    got = opw.group_moe_experts(
        x, index, route_weights, *packed, **options, activations=activations
    )
    want = opw.moe_experts(x, index, route_weights, *floats, **options)
    results = ([y, *torch.autograd.grad(y, leaves, out_grad)] for y in (got, want))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= share * theirs.norm()

    with pytest.raises(ValueError, match=r"48 input features, but `gate_up_proj`, without a gate,"):
        opw.group_moe_experts(x, index, route_weights, *packed, gate_layout="none")
    packed[1][2] = 0
    with pytest.raises(ValueError, match="expert 2 of `down_proj` is not a result"):
        opw.group_moe_experts(x, index, route_weights, *packed)


def test_empty_matrices():
    no_inputs, no_rows = opw.pack_groups(**draw(5, 0)), opw.pack_groups(**draw(0, 64))
    bias, x = torch.randn(5), torch.randn(3, 64, requires_grad=True)
    assert_close(opw.group_linear(torch.ones(3, 0), no_inputs, bias), bias.expand(3, 5))
    opw.group_linear(x, no_rows).sum().backward()
    assert_identical(x.grad, torch.zeros(3, 64))
    for packed in no_inputs, no_rows:
        assert_identical(opw.pack_groups(**opw.unpack_groups(packed)), packed)


def test_numpy_arrays_and_the_ways_to_tell_an_odd_k():
    codes, scale = np.full((2, 17), 0xFF, np.uint8), np.ones((2, 1), np.float16)
    for told in {"in_features": 33}, {"order": np.arange(33)}, {"group_size": 33}:
        packed = opw.pack_groups(codes, scale, **{"kind": "u4", "group_size": 48} | told)
        assert opw.group_linear(np.full(33, 127, np.float32), packed).tolist() == [33 * 127 * 7] * 2
        assert opw.unpack_groups(packed)["codes"][0, -1] == 0x0F
    packed = opw.pack_groups(codes, scale, kind="u4", group_size=48)
    with pytest.raises(ValueError, match=r"has 34 input features, but `x` gives 33.*`in_features`"):
        opw.group_linear(np.ones(33, np.float32), packed)


def with_value(tensor, value):
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": with_value(torch.ones(4, 2), torch.inf)}, r"NaN or infinity at \[3,1\]"),
        ({"scale": with_value(torch.ones(4, 2).half(), torch.nan)}, "`scale` has NaN"),
        ({"scale": with_value(torch.ones(2, 4).bfloat16(), -torch.inf).T}, "`scale` has NaN"),
        ({"scale": with_value(random_e4m3(4, 2), 255), "scale_kind": "e4m3"}, "E4M3's NaN"),
        ({"scale": random_e4m3(4, 2)}, "needs `scale_kind` e4m3"),
        ({"scale_kind": "e4m3"}, "`scale` must be uint8"),
        ({"scale": torch.ones(4, 3)}, r"ceil\(k / group_size\)\] = \[4,2\]"),
        ({"kind": "e4m3", "codes": with_value(random_e4m3(4, 64), 127)}, r"NaN at \[3,63\]"),
        ({"zero": with_value(random_bytes(4, 2, below=16), 16)}, "`zero` has more than u4's 15"),
        ({"zero": random_bytes(4, 2), "table": FP4}, "`zero` cannot go with `table`"),
        ({"zero": random_bytes(4, 2), "kind": "e4m3"}, "`zero` cannot go with e4m3"),
        ({"table": FP4, "kind": "u8"}, "`table` belongs to u4"),
        ({"channel_scale": with_value(torch.ones(4), torch.nan)}, r"`channel_scale` has .* \[3\]"),
        ({"order": torch.arange(64) // 32}, "must be a permutation.*argsort"),
        ({"order": torch.arange(64) + 1}, "`order` has 64"),
        ({"order": torch.arange(63)}, r"`order` must have shape \[k\] = \[64\]"),
        ({"group_size": 24}, "multiple of 16, or k = 64"),
        ({"group_size": 0}, "multiple of 16, or k = 64"),
        ({"in_features": 62}, "must have 31 bytes"),
    ],
)
def test_packing_refuses(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        opw.pack_groups(**draw(4, 64) | change)


def test_the_largest_finite_scales_pass_and_a_long_order_is_checked_to_its_end():
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        opw.pack_groups(
            **draw(1, 32) | {"scale": torch.full((1, 1), torch.finfo(dtype).min).to(dtype)}
        )
    given = draw(1, 70000) | {"order": torch.arange(70000)}
    opw.pack_groups(**given)
    given["order"][0] = 69999
    with pytest.raises(ValueError, match="69999 again"):
        opw.pack_groups(**given)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p[:16], r"has shape \[16,\d+\], but was packed as \[32,\d+\]; slice"),
        (lambda p: torch.cat([p, p]), "but was packed as"),
        (lambda p: p[:, :-1].contiguous(), "but was packed as"),
        (lambda p: p[16:], "not a result of `pack_groups`, or only a slice"),
        (lambda p: p.T.contiguous().T, "must be contiguous"),
        (lambda p: p[:1, :5], "not a result of `pack_groups`"),
        (lambda p: opw.pack(torch.ones(64, 64, dtype=torch.int8)).view(32, -1), "of `pack`, not"),
        (lambda p: opw.pack(torch.ones(64, 32, dtype=torch.int8)), r"`packed` must .*, got"),
        (lambda p: p.flatten().index_fill(0, torch.tensor(7), 9).view_as(p), "another release"),
        (lambda p: p.flatten().index_fill(0, torch.tensor(48), 9).view_as(p), "damaged header"),
    ],
)
def test_what_is_no_whole_matrix_is_refused(change, message):
    packed = change(opw.pack_groups(**draw(32, 64)))
    for use in (
        opw.unpack_groups,
        lambda packed: opw.group_linear(torch.ones(64), packed),
        lambda packed: opw.group_embedding(torch.tensor(0), packed, embedding_dim=64),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            use(packed)
