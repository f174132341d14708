"""Merging PEFT's adapters into quantized layers."""

import copy
import pickle
import warnings

import peft
import pytest
import torch

from hf_adapters import ON_EXPERTS, SCHEMES, adapted, base_state, layout, lora, quantized, shake
from hf_models import logits, relative_error, tiny
from opwright import hf
from opwright.nn import GroupLinear, Groups, QuantLinear
from support import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:.* re-quantizes")

# The distance between a tiny model and the same one quantized.
ROUNDING = {"w8a8": 0.03, "w4a8": 0.18}


@pytest.mark.parametrize(
    ("kind", "scheme"), [("llama", "w4a8"), ("gpt2", "w8a8"), ("qwen3_moe", "w4a8")]
)
def test_a_merged_model_keeps_its_formats_runs_as_programs_and_reopens(
    kind, scheme, paths, tmp_path
):
    base = quantized(kind, scheme)
    before, formats = logits(base), layout(base.state_dict())
    want = logits(model := adapted(base))
    with warnings.catch_warnings(record=True, action="default") as said:
        got = logits(merged := model.merge_and_unload())
    assert ["re-quantizes" in str(warning.message) for warning in said] == [True]
    assert relative_error(got, want) < ROUNDING[scheme] < relative_error(before, want) / 2
    assert layout(merged.state_dict()) == formats
    assert paths == [True, False, True]
    merged.save_pretrained(tmp_path)
    assert_identical(logits(hf.load(tmp_path)), got)


@pytest.mark.parametrize(
    ("kind", "config", "scheme"),
    [
        ("gpt2", lora(use_dora=True), "w4a8"),
        ("gpt2", lora(lora_bias=True), "w8a8"),
        ("llama", peft.IA3Config(), "w8a8"),
        *(("gpt_oss", ON_EXPERTS, scheme) for scheme in SCHEMES),
    ],
)
def test_unmerging_gives_back_the_very_codes(kind, config, scheme):
    before = logits(base := quantized(kind, scheme))
    want, state = logits(model := adapted(base, config)), base_state(model)
    model.merge_adapter(safe_merge=True)
    assert relative_error(logits(model), want) < relative_error(before, want) / 2
    model = pickle.loads(pickle.dumps(model))
    model.unmerge_adapter()
    torch.testing.assert_close(base_state(model), state, rtol=0, atol=1e-6)


def test_adapters_merge_one_after_another_and_disabling_undoes_them():
    base = quantized("llama", "w8a8")
    before, model = logits(base), adapted(base)
    model.add_adapter("second", lora())
    shake(model, "second").base_model.set_adapter(["default", "second"])
    want = logits(model.eval())
    model.merge_adapter(["default"])
    with pytest.warns(UserWarning, match="additionally merging"):
        model.merge_adapter(["second"])
    assert relative_error(logits(model), want) < 2 * ROUNDING["w8a8"]
    with model.disable_adapter():
        assert relative_error(logits(model), before) < ROUNDING["w8a8"]
    assert_identical(logits(model), want)


def test_what_was_merged_before_quantizing_can_be_unmerged():
    model = adapted(tiny("llama"))
    want = logits(model)
    model.merge_adapter()
    hf.accelerate(model, "w8a8")
    with pytest.warns(UserWarning, match="unmerging .* re-quantizes"):
        model.unmerge_adapter()
    assert relative_error(logits(model), want) < 2 * ROUNDING["w8a8"]


def fp4_layer():
    table = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]).char()
    codes = torch.randint(256, (64, 128), dtype=torch.uint8)
    return GroupLinear.from_groups(Groups(codes, torch.rand(64, 8), "u4", 32, 256, table=table))


LAYERS = {
    "int8": QuantLinear.from_float,
    "4 bits": GroupLinear.from_float,
    "8 bits": lambda linear: GroupLinear.from_float(linear, 8),
    "symmetric": lambda linear: GroupLinear.from_groups(
        Groups.quantize(linear.weight.detach().bfloat16(), symmetric=True)
    ),
}


def floats_in(layer):
    is_int8 = isinstance(layer, QuantLinear)
    return layer.weight * layer.weight_scale if is_int8 else layer.groups().dequantize()


def merge_of(layer, size):
    """The change that an adapter asks for, and the one that merging makes."""
    old = floats_in(layer)
    model = adapted(torch.nn.Sequential(layer), lora(init_lora_weights=False), size=0)
    wrapper = model.base_model.model[0]
    wrapper.scaling["default"] *= (
        size * old.std() / wrapper.get_delta_weight("default").std().item()
    )
    wanted = wrapper.get_delta_weight("default").detach()
    return wanted, floats_in(model.merge_and_unload()[0]) - old


@pytest.mark.parametrize("steps", [0.05, 0.3, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_rounding_does_not_swallow_a_small_adapter(name, steps):
    linear = torch.nn.Linear(256, 128)
    torch.nn.init.normal_(linear.weight)
    step = 0.02 if name in ("int8", "8 bits") else 0.3
    wanted, made = merge_of(LAYERS[name](linear), steps * step)
    assert (made * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.12)
    assert (made - wanted).std() < 0.5 * step


@pytest.mark.parametrize("name", ["int8", "4 bits"])
def test_the_errors_of_two_merges_are_independent(name):
    layer = LAYERS[name](torch.nn.Linear(256, 128))
    merges = [merge_of(layer, 0.002 if name == "int8" else 0.03) for _ in range(2)]
    errors = torch.stack([(made - wanted).flatten() for wanted, made in merges])
    assert errors.corrcoef()[0, 1].abs() < 0.1


def test_a_table_of_values_becomes_integers():
    wanted, made = merge_of(layer := fp4_layer(), 1)
    assert layer.describe() == "linear, int4 in groups of 32"
    assert relative_error(made, wanted) < 0.15


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_untrained_adapter_changes_no_code(scheme):
    base = quantized("llama", scheme)
    state = base_state(base)
    assert_identical(base_state(adapted(base, size=0).merge_and_unload()), state)


@pytest.mark.parametrize("is_safe", [False, True])
def test_a_broken_adapter_is_not_merged(is_safe):
    model = adapted(quantized("gpt2", "w4a8"), lora(lora_bias=True))
    wrapper, state = model.transformer.h[0].attn.c_attn, base_state(model)
    wrapper.lora_A["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        model.merge_adapter(safe_merge=is_safe)
    assert not wrapper.merged
    assert_identical(base_state(model), state)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
@pytest.mark.parametrize("name", ["embed_tokens", "lm_head"])
def test_a_tied_layer_changes_alone(name, option, scheme, tmp_path):
    config = lora(**{"target_modules": ["q_proj"], option: [name]})
    model = adapted(quantized("llama", scheme, quantize_head=True), config)
    want = logits(model)
    got = logits(merged := model.merge_and_unload())
    assert relative_error(got, want) < ROUNDING[scheme] / 1.5
    assert_identical(logits(copy.deepcopy(merged)), got)
    merged.save_pretrained(tmp_path)
    assert_identical(logits(hf.load(tmp_path)), got)
