"""What `opwright verify` accepts and what it catches."""

import numpy as np
import pytest
import torch

import opwright as opw
from dumps import Sample, cli, device_dump, refused
from opwright._schema import OPS, find
from opwright.testing import _families, assert_matches

SMALLER = {"C4A": "S=20 H=64", "C4Li": "S=20 H=64", "C128A": "S=260 H=32", "mamba2_130m": "S=20"}
SMALLER |= {"mamba_130m": "L=20", "selective_scan_fn": "L=40"}
SMALLER |= {
    "mamba_chunk_scan_combined": "S=70",
    "mamba3_siso_combined": "S=40",
    "mamba3_mimo": "S=20",
}


def variants():
    for op in OPS:
        forward = find(op.name.removesuffix("_grad")) if op.is_gradient else op
        words = f"{op.name} {SMALLER.get(forward.name, '')}".strip()
        yield words
        main = next(p for p in forward.inputs + forward.attrs if p.name == forward.data_type)
        yield from (f"{words} --dtype {dtype}" for dtype in main.dtypes[1:] if dtype != "uint8")
        for name in (line.split()[0] for line in op.scenarios):
            yield f"{op.name} {name} {SMALLER.get(name, SMALLER.get(forward.name, ''))}"


@pytest.mark.parametrize("words", list(variants()))
def test_every_case_passes_and_one_wrong_element_of_any_result_fails(tmp_path, words):
    cli("case", *words.split(), "-o", tmp_path / "case.safetensors")
    assert "still the golden" in refused("verify", tmp_path / "case.safetensors")
    dump = device_dump(tmp_path, *words.split())
    assert dump.passes("--criterion", "three-way")
    report = dump.report("--time", "1ms", expect=0)
    assert (report["speed"]["operations"] > 0) == ("pack" not in words)
    assert not any("not judged" in note for note in report["notes"])
    for name in (entry["name"] for entry in report["tensors"]):
        right = dump[name].copy()
        assert right.any(), f"{name} is all zeros, which proves little"
        at = np.nan_to_num(np.abs(right.astype(float)), posinf=0).argmax()
        is_float = right.dtype.kind not in "iu"
        dump[name].flat[at] = right.flat[at] * 0.95 if is_float else right.flat[at] // 2 ^ 16
        assert name in dump.failures()
        dump[name] = right


def case_of(folder, *words):
    cli("case", *words, "-o", folder / "case.safetensors")
    return Sample(folder / "case.safetensors")


def test_only_the_results_that_a_device_has_replaced_are_judged(tmp_path):
    dump = case_of(tmp_path, "rmsnorm", "return_sum=true")
    dump["out.out"] = dump["out.out"].astype(np.float32)
    assert "`out.sum` is still the golden" in refused("verify", dump.save())
    dump["out.sum"] = dump["out.sum"].astype(np.float32)
    report = dump.report(expect=0)
    assert [it["name"] for it in report["tensors"]] == ["out.out", "out.sum"]
    assert "Still the golden, so not judged: grad.input" in report["notes"][-1]


def test_a_golden_is_known_without_its_metadata_and_as_the_other_dump(tmp_path):
    right = device_dump(tmp_path, "rmsnorm").save()
    dump = case_of(tmp_path, "rmsnorm")
    assert "in the other dump" in refused("verify", right, "--against", dump.path)
    with pytest.raises(ValueError, match="still the golden"):
        assert_matches(dict(dump), op="rmsnorm")


def test_right_integers_differ_from_the_golden_that_they_replace(tmp_path):
    dump = case_of(tmp_path, "number_count")
    dump["out.out"] = opw.number_count(dump["in.numbers"], 64)
    assert dump.passes()


@pytest.mark.parametrize(("factor", "is_noted"), [(1 + 2.0**-9, True), (1.1, False)])
def test_an_error_of_one_16_bit_rounding_is_called_so(tmp_path, factor, is_noted):
    dump = device_dump(tmp_path, "linear", "--forward-only")
    dump["out.out"] *= np.float32(factor)
    assert (
        any("one more 16-bit rounding" in it for it in dump.report(expect=1)["notes"]) == is_noted
    )


def test_upstream_goldens_pass(golden):
    assert "13 of 13" in cli("verify", *golden.glob("mamba/*.safetensors")).out
    cli("verify", *golden.glob("compressor/*.safetensors"), "--ignore", "*_hi", "--ignore", "valid")
    cli("verify", *golden.glob("onnx/prelu_torch*.safetensors"))


# ---- Faults that "99.5% of the elements are close" would pass ----

CRITERIA = pytest.mark.parametrize("options", [(), ("--criterion", "three-way")])


@CRITERIA
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_nan(tmp_path, options, value):
    dump = device_dump(tmp_path, "compressor")
    dump["grad.x"][1, 7, 100] = value
    assert dump.failures(*options) == {"grad.x"}
    entry = dump.tensors(*options, expect=1)["grad.x"]
    assert (entry["outside"], entry["misplaced"]) == (1, 1)
    assert (entry["worst"][0]["index"], entry["worst"][0]["got"]) == ([1, 7, 100], str(value))


@CRITERIA
def test_one_wrong_tail_element(tmp_path, options):
    dump = device_dump(tmp_path, "quant_matmul", "333", "1000", "111")
    dump["out.out"][-1, -1] *= 1.02
    entry = dump.tensors(*options, expect=1)["out.out"]
    assert (entry["outside"], entry["extent"]) == (1, [[332, 332], [999, 999]])


def test_swapped_scales_that_are_nearly_equal(tmp_path):
    dump = device_dump(tmp_path, "quant_matmul", "64", "64", "96")
    for name in "in.a_scale", "in.b_scale":
        dump[name] = 0.01 + dump[name] / 500
    a, b, a_scale, b_scale = (dump[f"in.{name}"] for name in ("a", "b", "a_scale", "b_scale"))
    right = dump["out.out"] = opw.quant_matmul(a, b, a_scale, b_scale)
    assert dump.passes()
    dump["out.out"] = opw.quant_matmul(a, b, b_scale, a_scale)
    np.testing.assert_allclose(dump["out.out"], right, rtol=1e-2, atol=1e-6)
    assert dump.failures() == {"out.out"}


def test_an_inclusive_prefix_sum_of_small_terms(tmp_path):
    dump = device_dump(tmp_path, "bwd_dadt_cumsum_fused", "S=256")
    dump["in.ddA_cs_rev"] *= 3e-3
    suffix, prefix = (
        (dump[f"in.ddA_cs{end}"] * np.exp(dump[f"in.dA_cs{end}"])).reshape(2, 3, 4, 64)
        for end in ("", "_rev")
    )
    inclusive = suffix[..., ::-1].cumsum(-1)[..., ::-1] + prefix.cumsum(-1)
    right = dump["out.ddt_out"] = (inclusive - prefix).reshape(2, 3, 256)
    assert dump.passes()
    dump["out.ddt_out"] = inclusive.reshape(2, 3, 256)
    assert np.abs(dump["out.ddt_out"] - right).max() < 2e-3 * np.abs(right).max()
    assert dump.failures() == {"out.ddt_out"}


def test_tiny_gradients_are_held_to_their_own_scale(tmp_path):
    dump = device_dump(tmp_path, "mamba_chunk_scan_combined")
    for name in dump:
        if name.startswith(("dout.", "grad.")):
            dump[name] *= 2.0**-40
    assert dump.passes()
    dump["grad.A"] *= 1.01
    assert dump.failures() == {"grad.A"}


@pytest.mark.parametrize(
    ("words", "name", "at", "value", "result", "wrong"),
    [
        ("moe_experts --dtype bf16", "in.x", 0, 25, "out.out", np.s_[-1]),
        ("rmsnorm_rope", "in.weight", 0, 200, "out.out", np.s_[:, -1]),
        ("rmsnorm_gated", "in.weight", 0, 1e7, "out.out", np.s_[:, -1]),
        ("compressor decode", "in.ape", np.s_[:, 0], -1e9, "out.state_cache", np.s_[..., 1]),
    ],
)
def test_an_outlier_hides_no_other_row_or_column(tmp_path, words, name, at, value, result, wrong):
    dump = device_dump(tmp_path, *words.split(), "--forward-only")
    dump[name][at] = value
    cli("run", dump.save("changed.safetensors"), "-o", dump.path)
    dump = Sample(dump.path)
    assert dump.passes()
    dump[result][wrong] = dump["in.state_cache"][wrong] if "cache" in result else 0
    assert dump.failures() == {result}


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("moe_gate T=300", {"in.logits": 40}),
        ("moe_gate scoring=sigmoid", {"in.logits": 12}),
        ("moe_gate deepseek_v4 T=200", {"in.logits": 40}),
        ("moe_gate deepseek_v3 T=500 --dtype bf16", {"in.logits": 4, "in.bias": 0}),
        ("moe_router_loss E=3 expert_count={5,5,5}", {"dout.z_loss": 0}),
        ("compressor --dtype f32", {"in.x": 300}),
        ("attention sliding --dtype bf16", {"in.sinks": 3}),
    ],
)
def test_the_kernels_pass_on_badly_conditioned_inputs(tmp_path, words, change):
    dump = device_dump(tmp_path, *words.split())
    dump.update({name: (dump[name] * by).astype(dump[name].dtype) for name, by in change.items()})
    cli("run", dump.save("changed.safetensors"), "-o", dump.path)
    cli("verify", dump.path)


def test_junk_in_a_cache_must_stay_and_loosens_nothing(tmp_path):
    dump = device_dump(tmp_path, "compressor", "paged", "--forward-only")
    for name in "in.state_cache", "out.state_cache":
        dump[name][0, :2, 0] = 1e30, np.nan
    assert dump.passes()
    dump["out.state_cache"][1, 0, 0] += 0.01
    dump["out.state_cache"][0, 5, 5] *= 1 + 1e-6
    assert dump.tensors(expect=1)["out.state_cache"]["outside"] == 2


# ---- The figures ----


def prelu_dump(folder, x):
    dump = device_dump(folder, "prelu", "--forward-only")
    dump.update({"in.x": x, "in.alpha": np.ones(1, x.dtype), "out.out": x.copy()})
    return dump


def test_the_figures_are_those_of_the_errors(tmp_path):
    dump = prelu_dump(tmp_path, np.full((300, 400), 3, np.float16))
    dump["in.x"][299, 5] = dump["out.out"][299, 5] = 0.25
    dump["out.out"][0, 1] += 2.0**-7
    dump["out.out"][299, 5] -= 2.0**-8
    entry = dump.tensors(expect=1)["out.out"]
    assert (entry["max_abs"], entry["max_rel"], entry["max_ulps"]) == (2.0**-7, 2.0**-6, 16)
    assert entry["rms"] == pytest.approx(np.sqrt((2.0**-14 + 2.0**-16) / 120000))
    assert (entry["outside"], entry["checked"]) == (2, 120000)
    worst = [(at["index"], at["got"], at["expected"]) for at in entry["worst"]]
    assert worst == [([299, 5], 0.25 - 2.0**-8, 0.25), ([0, 1], 3 + 2.0**-7, 3)]
    for option, bound in ("--ulps", 16), ("--rtol", 0.016), ("--atol", "out=0.008"):
        assert dump.passes(option, bound)
    for option, bound in ("--ulps", 15), ("--rtol", 0.015), ("--atol", "out.out=0.006"):
        assert dump.failures(option, bound)
    assert "no result" in refused("verify", dump.path, "--atol", "outt=1")
    assert "finite" in refused("verify", dump.path, "--rtol", "nan")


def test_the_tolerance_is_the_declared_one(tmp_path):
    """`rmsnorm_rope` declares [2e-6, 3], and a device gets at least 2e-5."""
    cli("case", "rmsnorm_rope", "--dtype", "f16", "--no-edges", "-o", tmp_path / "case.safetensors")
    dump = Sample(tmp_path / "case.safetensors")
    atol = pytest.approx((2e-5 + 3 * 2.0**-11) * np.abs(dump["out.out"]).max())
    dump["out.out"] = dump["out.out"].astype(np.float16)
    assert dump.tensors(expect=0)["out.out"]["tolerance"] == {"atol": atol, "rtol": 0, "ulps": 1}


def test_nan_and_infinity_are_right_only_where_the_golden_has_them(tmp_path):
    x = np.float32([np.nan, np.inf, -np.inf, 1])
    dump = prelu_dump(tmp_path, x)
    assert dump.passes()
    for wrong in [0, np.inf, -np.inf, 1], [np.nan, -np.inf, -np.inf, 1], [np.nan, 3e38, -np.inf, 1]:
        dump["out.out"] = np.float32(wrong)
        assert dump.tensors("--atol", "1e39", expect=1)["out.out"]["misplaced"] == 1


def test_overflow_gives_infinity(tmp_path):
    dump = prelu_dump(tmp_path, np.float16([-60000, -30000]))
    dump["in.alpha"] *= 2
    dump["out.out"] = np.float16([-np.inf, -60000])
    assert dump.passes()
    dump["out.out"][1] = -np.inf
    assert dump.failures()


def test_integers_are_compared_in_all_their_bits():
    dump = {"expert_count": [2**60 + 1], "capacity": [2**61], "n_worker": 1}
    assert_matches(dump | {"out": [2**60 + 1]}, op="limit_by_capacity")
    with pytest.raises(AssertionError):
        assert_matches(dump | {"out": [2**60]}, op="limit_by_capacity", atol=10)


def test_a_sum_that_cancels_is_judged_by_its_terms():
    x = -np.random.default_rng(0).uniform(1, 2, 4000).astype(np.float32)
    grad = np.resize(np.float32([1, -1]), 4000)
    grad[-1] = (0.2 - x[:-1].astype(float) @ grad[:-1]) / x[-1]
    exact = x.astype(float) @ grad
    dump = {"x": x, "alpha": np.float32([0.5]), "dout.out": grad}
    assert_matches(dump | {"grad.alpha": [exact + 2e-5]}, op="prelu")
    with pytest.raises(AssertionError):
        assert_matches(dump | {"grad.alpha": [exact + 1e-3]}, op="prelu")


def test_time_gives_rates_by_the_cost_model(tmp_path):
    dump = device_dump(tmp_path, "quant_matmul", "10", "20", "30")
    for time in "2us", "0.002 ms", "2e-6":
        speed = dump.report("--time", time, expect=0)["speed"]
        assert speed["gop_per_s"] == pytest.approx(2 * 10 * 20 * 30 / 2e3)
        assert speed["gb_per_s"] == pytest.approx((300 + 600 + 4 * 30 + 2 * 200) / 2e3)
    for time in "0", "fast", "1h", "nan":
        assert "--time" in refused("verify", dump.path, "--time", time)


# ---- Right answers that are not ours ----


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_scales_may_be_applied_in_another_order(tmp_path, dtype):
    dump = device_dump(tmp_path, "quant_matmul", "bias=auto", "--dtype", dtype)
    sums = (dump["in.a"].astype(int) @ dump["in.b"]).astype(np.float32)
    out = sums * (dump["in.a_scale"][:, None] * dump["in.b_scale"]) + dump["in.bias"]
    dump["out.out"] = out.astype(dump["out.out"].dtype)
    assert dump.passes()


@pytest.mark.parametrize("words", ["quant_linear", "quant_matmul --dtype float32"])
@pytest.mark.parametrize(("size", "k"), [(64, 300), (128, 14336)])
def test_blocks_may_be_added_in_another_order(tmp_path, words, size, k):
    dump = device_dump(tmp_path, *words.split(), f"block_size={size}", f"k={k}", "bias=auto")
    ours, scale, cuts = dump["out.out"], dump["in.b_scale"], range(size, k, size)
    if words == "quant_linear":
        blocks = [opw.quantize_per_token(x) for x in np.split(dump["in.x"], cuts, 1)]
    else:
        blocks = zip(np.split(dump["in.a"], cuts, 1), dump["in.a_block_scale"].T, strict=True)
        scale = scale * dump["in.a_scale"][:, None]
    terms = [
        a.astype(np.float32) @ b.astype(np.float32) * a_scale[:, None] * scale
        for (a, a_scale), b in zip(blocks, np.split(dump["in.b"], cuts), strict=True)
    ]
    dump["out.out"] = sum(reversed(terms), dump["in.bias"])
    assert (dump["out.out"] != ours).any()
    assert dump.passes()
    dump["out.out"] -= terms[-1] / 20
    assert dump.failures() == {"out.out"}


@pytest.mark.parametrize("k", [300, 14336])
@pytest.mark.parametrize("wrong_size", [None, 128])
def test_a_scale_per_token_or_per_larger_block_fails(tmp_path, k, wrong_size):
    dump = device_dump(tmp_path, "quant_linear", "block_size=64", f"k={k}", "--forward-only")
    x, b, b_scale = (dump[f"in.{name}"] for name in ("x", "b", "b_scale"))
    dump["in.b"] = opw.pack(b)
    assert dump.passes()
    dump["out.out"] = opw.quant_linear(x, b, b_scale, block_size=wrong_size)
    assert dump.failures() == {"out.out"}


def test_any_routes_may_survive_pruning(tmp_path):
    dump = device_dump(tmp_path, "prune_gate_by_capacity")
    ids, ours = dump["in.gate_idx"], dump["out.out_gate_idx"]
    latest = opw.prune_gate_by_capacity(ids[::-1], dump["in.expert_count"], 4, 2)[::-1].copy()
    assert (latest != ours).any()
    dump["out.out_gate_idx"] = latest
    assert "chose otherwise" in dump.report(expect=0)["notes"][0]
    kept, dropped = np.flatnonzero(latest >= 0)[0], np.flatnonzero((latest < 0) & (ids >= 0))[0]
    for at, value in (kept, -1), (dropped, ids[dropped]), (kept, latest[kept] ^ 1):
        dump["out.out_gate_idx"] = np.where(np.arange(ids.size) == at, value, latest)
        assert dump.tensors(expect=1)["out.out_gate_idx"]["outside"] in (1, 2)


def is_accepted(op, **dump):
    try:
        assert_matches(dump, op=op)
    except AssertionError:
        return False
    return True


def test_senders_may_be_served_in_any_order():
    call = {"expert_count": [2, 3, 4], "capacity": [5], "n_worker": 3}
    grants = [[a, b, c] for a in range(6) for b in range(6) for c in range(6)]
    accepted = [out for out in grants if is_accepted("limit_by_capacity", **call, out=out)]
    assert accepted == [[0, 1, 4], [0, 3, 2], [1, 0, 4], [2, 0, 3], [2, 3, 0]]


def test_an_experts_positions_may_stand_in_any_order():
    call = {"X": [[0, 2], [0, 2], [-1, -1]], "cum_count": [2, 2, 4, 4]}
    for out in [2, 0, 3, 1], [0, 2, 3, 1, 77, 0]:
        assert is_accepted("assign_pos", **call, Out=out)
    for out in [0, 0, 1, 3], [0, 1, 2, 3], [0, 2, 1, 4], [0, 2, 1, 99], [0, 2, 1, -1]:
        assert not is_accepted("assign_pos", **call, Out=out)
    with pytest.raises(ValueError, match="4 routes"):
        is_accepted("assign_pos", **call, Out=[0, 2, 1])


def test_permuted_rows_may_stand_in_any_order_if_all_results_agree():
    x = np.float32([[1], [2], [3]])
    call = {"x": x, "top_k_index": [[1], [-1], [1]], "num_experts": 2, "offsets": [0, 0, 2]}
    call |= {"route_of_row": [2, 0, 9], "row_of_route": [[1], [-1], [0]]}
    call |= {"rows": [[3.0], [1.0], [np.nan]], "dout.rows": x, "grad.x": [[2.0], [0.0], [1.0]]}
    assert is_accepted("moe_permute", **call)
    assert not is_accepted("moe_permute", **call | {"rows": [[1.0], [3.0], [0.0]]})
    assert not is_accepted("moe_permute", **call | {"grad.x": [[1.0], [0.0], [2.0]]})


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_tied_scores_may_rank_either_way(scoring):
    logits = np.float32([[1, 3, 1, 0.9999, 3]])
    scores = (
        np.exp(logits) / np.exp(logits).sum() if scoring == "softmax" else 1 / (1 + np.exp(-logits))
    )

    def accepts(*index):
        results = {"top_k_index": [index], "top_k_weights": scores[:, list(index)]}
        return is_accepted("moe_gate", logits=logits, top_k=3, scoring=scoring, **results)

    assert all(accepts(*index) for index in ([1, 4, 0], [4, 1, 2]))
    assert not any(accepts(*index) for index in ([1, 4, 3], [1, 1, 0], [0, 1, 4]))


def test_given_experts_leave_no_choice():
    call = {"logits": np.zeros((1, 3), np.float32), "top_k": 2, "expert_ids": [[2, 2]]}
    call |= {"normalize": True, "top_k_weights": np.float32([[0.5, 0.5]])}
    assert is_accepted("moe_gate", **call, top_k_index=[[2, 2]])
    assert not is_accepted("moe_gate", **call, top_k_index=[[2, 1]])


def test_tied_weights_may_drop_either_route():
    weights = np.float32([[0.5], [0.5], [0.4]])
    call = {"top_k_index": [[0]] * 3, "top_k_weights": weights, "num_experts": 1, "capacity": 1}
    for policy, valid in ("weight", [0, 1]), ("position", [0]):
        for token in range(3):
            stays = np.arange(3)[:, None] == token
            results = {"kept_index": stays - 1, "kept_weights": weights * stays}
            is_valid = is_accepted("moe_drop_routes", **call, drop_policy=policy, **results)
            assert is_valid == (token in valid)


@pytest.mark.parametrize(
    ("words", "last", "first_free"),
    [("seqused={50,9}", (1, 1), (1, 2)), ("x=[30,128] cu_seqlens={0,7,30}", 5, 6)],
)
def test_padding_rows_may_hold_anything(tmp_path, words, last, first_free):
    dump = device_dump(tmp_path, "compressor", words)
    dump["out.cmp_kv"][first_free] = dump["dout.cmp_kv"][first_free] = np.nan
    assert "padding" in dump.report(expect=0)["notes"][0]
    dump["out.cmp_kv"][last] = 0
    assert dump.failures() == {"out.cmp_kv"}


def test_slots_without_a_chunk_may_hold_anything(tmp_path):
    dump = device_dump(tmp_path, "dacs_segsum", "S=40 chunk_size=16 cu_seqlens={0,16,16,40}")
    unused = ~dump["out.segsum"].any((0, 1, 3, 4))
    assert unused.tolist() == [False, True, True, False, False]
    dump["out.segsum"][:, :, unused] = np.nan
    assert dump.tensors(expect=0)["out.segsum"]["checked"] == 2 * 3 * 3 * 16 * 16


def test_angles_count_modulo_two_pi(tmp_path):
    dump = device_dump(tmp_path, "mamba3_siso_combined", "stateful")
    dump["out.angle_state"] -= np.float32(2 * np.pi)
    assert dump.passes()
    dump["out.angle_state"] += np.float32(np.pi)
    assert dump.failures() == {"out.angle_state"}
    dump["out.angle_state"][...] = 1e20
    assert dump.tensors(expect=1)["out.angle_state"]["outside"] == dump["out.angle_state"].size


def test_a_family_module_is_found_without_a_list(tmp_path, monkeypatch):
    dump = device_dump(tmp_path, "rmsnorm_gated", "--forward-only")
    dump["out.out"][0, 0] += 0.5
    assert dump.failures()
    (tmp_path / "toy.py").write_text(
        "from opwright.testing._families import Rules\n"
        "RULES = {'rmsnorm_gated': Rules(adjust_tolerance=lambda _, it: it['out'].widen(1))}"
    )
    monkeypatch.setattr(_families, "__path__", [*_families.__path__, str(tmp_path)])
    monkeypatch.setattr(_families, "_all_rules", _families._all_rules.__wrapped__)
    assert dump.passes()


# ---- Two devices ----


def test_against_sets_both_beside_the_golden(tmp_path):
    ours = device_dump(tmp_path, "rmsnorm_gated")
    other = Sample(ours.save("other.safetensors"))
    other["out.out"][3, 4] += 0.5
    entry = ours.tensors("--against", other.save(), expect=1)["out.out"]
    assert (entry["passed"], entry["other"]["passed"]) == (True, False)
    assert entry["between"]["max_abs"] == pytest.approx(0.5)
    np.savez(tmp_path / "results.npz", **{"out.out": ours["out.out"]})
    assert "grad.x" in ours.report("--against", tmp_path / "results.npz", expect=0)["notes"][0]
    other["in.x"][0, 0] += 1
    assert "other.safetensors: its `in.x`" in refused(
        "verify", ours.path, "--against", other.save()
    )
    other.metadata["attrs"] = '{"eps": 1}'
    assert "its `eps`" in refused("verify", ours.path, "--against", other.save())


def test_three_way_goes_by_the_baselines_errors(tmp_path):
    cli("case", "rmsnorm_gated", "200", "70", "--no-edges", "-o", tmp_path / "golden.safetensors")
    golden = Sample(tmp_path / "golden.safetensors")

    def noisy(name, share):
        dump = Sample(golden.save(name))
        dump["out.out"] *= 1 + share * np.random.default_rng(0).uniform(-1, 1, (200, 70))
        return dump

    options = "--criterion", "three-way", "--against", noisy("base.safetensors", 1e-3).save()
    assert noisy("a.safetensors", 1.5e-3).failures() == {"out.out"}
    ratios = noisy("a.safetensors", 1.5e-3).tensors(*options, expect=0)["out.out"]["ratios"]
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1.5), rel=1e-3)
    assert noisy("b.safetensors", 2.5e-3).failures(*options) == {"out.out"}
    broken = noisy("broken.safetensors", 2)
    assert not broken.tensors(*options[:3], broken.save(), expect=1)["out.out"]["other"]["passed"]


def test_three_way_bounds_every_element_and_spares_float32_noise(tmp_path):
    dump = device_dump(tmp_path, "compressor")
    dump["grad.ape"] *= np.float32(1 + 2.0**-21)
    assert dump.passes("--criterion", "three-way")
    dump["grad.wkv"].flat[np.abs(dump["grad.wkv"].astype(float) - 0.13).argmin()] = 0
    assert dump.failures("--criterion", "three-way") == {"grad.wkv"}


# ---- Python ----


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_assert_matches_takes_torch_tensors(dtype):
    x = torch.randn(4, 3, 5, dtype=dtype).transpose(0, 2).requires_grad_()
    alpha = torch.rand(3, dtype=dtype, requires_grad=True)
    out = torch.nn.functional.prelu(x, alpha)
    out.backward(dout := torch.randn_like(out))
    dump = {"X": x, "Alpha": alpha, "Out": out, "Out@GRAD": dout, "X@GRAD": x.grad}
    assert_matches(dump, op="prelu", attrs={"mode": "channel"})
    wrong = dump | {"X@GRAD": x.grad * 1.1}
    with pytest.raises(AssertionError, match=r"grad\.x .* FAIL"):
        assert_matches(wrong, op="prelu", attrs={"mode": "channel"})
    assert_matches(wrong, op="prelu", attrs={"mode": "channel"}, rtol={"grad.x": 0.2})
    with pytest.raises(ValueError, match="alpha"):
        assert_matches(dump, op="prelu")
