"""PEFT's adapters on quantized layers: adding, training, saving and loading them."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from peft import get_peft_model_state_dict, prepare_model_for_kbit_training
from safetensors.torch import load_file

from hf_adapters import (
    ACTIVATIONS,
    ON_EXPERTS,
    SCHEMES,
    adapted,
    base_state,
    dequantized,
    gradients,
    layout,
    lora,
    quantized,
    shake,
)
from hf_models import logits, relative_error, tiny, tokens
from opwright import hf
from opwright.hf.adapters import _support
from opwright.nn import GroupLinear, QuantLinear
from support import assert_identical, run_python

pytestmark = pytest.mark.filterwarnings("error:the model reads the weight")

# The `load_adapter` of transformers 5.17 drops `modules_to_save`, on a float model too.
LOADS_WHOLE_MODULES = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
ENDS = ["embed_tokens", "lm_head"]
OTHERS = {
    "dora": lora(use_dora=True),
    "alora": lora(alora_invocation_tokens=tokens()[0, 2:3].tolist(), task_type="CAUSAL_LM"),
    "embeddings": lora(target_modules=ENDS),
    "saved": lora(modules_to_save=[*ENDS, "layers.1.mlp"]),
    "weights": lora(target_modules=[], target_parameters=["q_proj.weight", "up_proj.weight"]),
    "adalora": peft.AdaLoraConfig(
        target_modules="all-linear", total_step=4, lora_alpha=64, orth_reg_weight=0.0
    ),
    "ia3": peft.IA3Config(),
    "loha": peft.LoHaConfig(target_modules="all-linear", alpha=32),
    "lokr": peft.LoKrConfig(target_modules="all-linear"),
    "oft": peft.OFTConfig(target_modules="all-linear", oft_block_size=8),
    "vera": peft.VeraConfig(r=16, d_initial=2.0),
    "prompt": peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, prompt_tuning_init="SAMPLE_VOCAB"
    ),
}


def assert_as_on_floats(base, config):
    floats, ours = adapted(dequantized(base), config), adapted(base, config)
    assert relative_error(logits(ours), logits(floats)) < ACTIVATIONS
    got, want = gradients(ours), gradients(floats)
    assert layout(got) == layout(want)
    flat = (torch.cat([grad.flatten() for grad in each.values()]) for each in (got, want))
    assert relative_error(*flat) < ACTIVATIONS
    assert max(relative_error(got[name], want[name]) for name in want) < 5 * ACTIVATIONS
    return ours


@pytest.mark.parametrize(
    ("kind", "scheme"), [("llama", "w8a8"), ("llama", "w4a8"), ("gpt2", "w4a8"), ("bamba", "w8a8")]
)
def test_lora_has_the_results_and_gradients_of_the_dequantized_model(kind, scheme):
    base = quantized(kind, scheme)
    before, state = logits(base), base_state(base)
    model = assert_as_on_floats(base, lora())
    assert relative_error(logits(model), before) > 10 * ACTIVATIONS
    assert_identical(base_state(model), state)
    assert_identical(logits(model.unload()), before)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_are_adapted_as_parameters(kind, scheme):
    base = quantized(kind, scheme)
    floats = dequantized(base)
    config = lora() if kind == "mixtral" else ON_EXPERTS
    name, results = "base_model.model.model.layers.0.mlp.experts", []
    routes = torch.randn(9, 32), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    for model in adapted(base, config), adapted(floats, config):
        experts = model.get_submodule(name)
        out = experts(*routes)
        learning = [p for p in experts.parameters() if p.requires_grad]
        results.append([out, *torch.autograd.grad(out.square().sum(), learning)])
    assert len(results[0]) == 5
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", OTHERS)
def test_other_adapters_do_too(name):
    base = quantized("gemma" if name in ("embeddings", "saved") else "llama", "w4a8")
    before = logits(base)
    model = assert_as_on_floats(base, OTHERS[name])
    assert relative_error(logits(model)[:, -21:], before) > 3 * ACTIVATIONS


def test_all_that_is_supported_is_tested():
    methods = {config.peft_type.value for config in OTHERS.values()}
    assert methods.issuperset(_support.METHODS)
    assert all(any(getattr(c, v, None) for c in OTHERS.values()) for v in _support.VARIANTS)


def test_dora_sees_floats_in_a_layer_that_was_placed_by_hand():
    layers = QuantLinear.from_float(floats := torch.nn.Linear(32, 16)), floats
    models = (adapted(torch.nn.Sequential(layer), lora(use_dora=True)) for layer in layers)
    x = torch.randn(5, 32)
    assert relative_error(*(model(x) for model in models)) < 0.02


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lora(init_lora_weights="pissa"), "'pissa'"),
        (lora(init_lora_weights="olora"), "'olora'"),
        (lora(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        (lora(trainable_token_indices=[3]), "trainable_token_indices"),
        (lora(modules_to_save=ENDS[:1], ensure_weight_tying=True), "ensure_weight_tying"),
        (lora(velora_config=peft.VeloraConfig()), "velora_config"),
        (peft.FourierFTConfig(n_frequency=8), "FOURIERFT"),
    ],
)
def test_the_rest_is_refused_by_name_and_changes_nothing(config, name):
    model = quantized("llama", "w4a8")
    want = logits(model)
    for add in model.add_adapter, lambda config: peft.get_peft_model(model, config):
        with pytest.raises(ValueError, match=f"{name}.* before `accelerate`"):
            add(copy.deepcopy(config))
    assert_identical(logits(model), want)
    assert all(parameter.requires_grad for parameter in model.model.norm.parameters())
    model.add_adapter(lora())


def test_adapters_that_peft_installs_in_other_ways_are_refused_too():
    model = quantized("llama", "w4a8")
    with pytest.raises(ValueError, match="PeftMixedModel cannot"):
        peft.get_peft_model(model, lora(), mixed=True)
    with pytest.raises(ValueError, match="ADAPTION_PROMPT cannot"):
        peft.get_peft_model(model, peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1))


def test_pissa_works_on_skipped_layers_and_before_quantizing():
    config = lora(target_modules=["q_proj"], init_lora_weights="pissa")
    want, first = logits(tiny("llama")), adapted(tiny("llama"), config, size=0)
    hf.accelerate(first, "w8a8")
    for model in first, adapted(quantized("llama", "w8a8", skip="q_proj"), config, size=0):
        assert relative_error(logits(model), want) < ACTIVATIONS


# ---- Quantizing a model that has adapters ----


@pytest.mark.parametrize(
    ("kind", "config", "scheme"),
    [
        ("llama", lora(), "w4a8"),
        ("gpt2", lora(), "w8a8"),
        ("mixtral", lora(), "w8a8"),
        ("gemma", OTHERS["embeddings"], "w4a8"),
    ],
)
def test_the_order_of_adapting_and_quantizing_does_not_matter(kind, config, scheme):
    want, model = adapted(quantized(kind, scheme), config), adapted(tiny(kind), config)
    parameters = [p for p in model.parameters() if p.requires_grad]
    summary = hf.accelerate(model, scheme)
    assert_identical(model.state_dict(), want.state_dict())
    assert_identical(gradients(model), gradients(want))
    assert all(parameter.grad is not None for parameter in parameters)
    assert summary.left.keys() | summary.replaced.keys() <= dict(model.named_modules()).keys()


def test_layers_stay_float_under_a_method_that_needs_that():
    model = adapted(tiny("llama"), peft.FourierFTConfig(n_frequency=8))
    left = hf.accelerate(model, "w8a8").left
    assert "adapter" in left["base_model.model.model.layers.0.self_attn.q_proj.base_layer"]


def test_a_prompt_encoder_stays_float():
    options = {"num_virtual_tokens": 2, "prefix_projection": True, "encoder_hidden_size": 32}
    model = adapted(tiny("llama"), peft.PrefixTuningConfig(task_type="CAUSAL_LM", **options))
    want = layout(gradients(model))
    hf.accelerate(model, "w8a8")
    assert layout(gradients(model)) == want


# ---- Saving, loading and switching ----


@pytest.mark.parametrize(
    ("kind", "scheme", "config"),
    [
        ("gpt2", "w8a8", lora(bias="all")),
        ("llama", "w4a8", lora(target_modules=[*ENDS, "up_proj"])),
        ("qwen2", "w4a8", lora(modules_to_save=ENDS)),
        ("mixtral", "w4a8", lora()),
    ],
)
def test_an_adapter_passes_between_float_and_quantized_models(kind, scheme, config, tmp_path):
    base = quantized(kind, scheme)
    ours, floats = adapted(copy.deepcopy(base), config), adapted(dequantized(base), config)
    ours.save_pretrained(tmp_path / "ours")
    floats.save_pretrained(tmp_path / "floats")
    files = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "floats")
    )
    torch.testing.assert_close(*files)
    folder = str(tmp_path / "floats")
    loaded = [
        peft.PeftModel.from_pretrained(copy.deepcopy(base), folder, low_cpu_mem_usage=is_lazy)
        for is_lazy in (False, True)
    ]
    if LOADS_WHOLE_MODULES or not config.modules_to_save:
        base.load_adapter(folder)
        loaded.append(base)
    for model in loaded:
        assert relative_error(logits(model), logits(ours)) < ACTIVATIONS / 3


@pytest.mark.parametrize("scheme", SCHEMES)
def test_embeddings_that_are_saved_with_an_adapter_are_floats(scheme):
    base = quantized("llama", scheme)
    floats, model = adapted(dequantized(base)), adapted(base)
    want = get_peft_model_state_dict(floats, save_embedding_layers=True)
    for state in None, model.state_dict():
        got = get_peft_model_state_dict(model=model, state_dict=state, save_embedding_layers=True)
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("scheme", [None, "w4a8"])
def test_programs_notice_each_change_of_adapters(scheme, paths):
    base = quantized("llama", scheme)
    floats = dequantized(base)
    steps = [
        lambda model: None,
        lambda model: (model.add_adapter(lora(), "a"), shake(model, "a")),
        lambda model: (
            model.add_adapter(lora(target_modules=["up_proj"]), "bb"),
            shake(model, "bb"),
        ),
        lambda model: model.set_adapter(["a", "bb"]),
        lambda model: model.disable_adapters(),
        lambda model: (model.enable_adapters(), model.set_adapter("a")),
    ]
    for step in steps:
        for model in base, floats:
            torch.manual_seed(0)
            step(model)
        assert relative_error(logits(base.eval()), logits(floats.eval())) < ACTIVATIONS
    assert paths == [True] + [False] * 5


def test_each_row_of_a_batch_may_have_its_own_adapter():
    model = adapted(quantized("llama", "w4a8"))
    model.add_adapter("other", lora())
    mixed = logits(shake(model, "other").eval(), adapter_names=["other", "default"])
    torch.testing.assert_close(mixed[1], logits(model)[1])
    model.set_adapter("other")
    torch.testing.assert_close(mixed[0], logits(model)[0])


# ---- Smoothing ----


def smoothed():
    model = with_outliers()
    assert "smoothed 12" in hf.accelerate(model, "w8a8", calibration=tokens(4, 12)).calibration
    return model


def with_outliers():
    model = tiny("llama", attention_bias=True)
    for name, parameter in model.named_parameters():
        if name.endswith(("layernorm.weight", "up_proj.weight")):
            parameter.data[:3] *= 6
    return model


def test_lora_means_the_same_on_smoothed_layers():
    floats, model = adapted(with_outliers(), size=0.03), adapted(smoothed(), size=0.03)
    want = logits(floats)
    assert relative_error(logits(with_outliers()), want) > 10 * ACTIVATIONS
    for twin in model, pickle.loads(pickle.dumps(model)):
        assert relative_error(logits(twin), want) < 2 * ACTIVATIONS
    got, wanted = gradients(model), gradients(floats)
    assert max(relative_error(got[name], wanted[name]) for name in wanted) < 10 * ACTIVATIONS
    with pytest.warns(UserWarning, match="re-quantizes"):
        assert relative_error(logits(model.merge_and_unload()), want) < 3 * ACTIVATIONS


def test_what_smoothing_would_change_is_refused(tmp_path):
    model = smoothed()
    for config in lora(use_dora=True), lora(bias="all"), lora(modules_to_save=["input_layernorm"]):
        with pytest.raises(ValueError, match="calibration has rescaled"):
            peft.get_peft_model(model, config)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"q_proj.* calibration has rescaled"):
        peft.get_peft_model(hf.load(tmp_path), lora())
    peft.get_peft_model(hf.load(tmp_path), lora(target_modules=["o_proj"]))


def test_lora_fits_a_model_with_only_some_blocks_smoothed():
    model = with_outliers()
    summary = hf.accelerate(model, "w8a8", calibration=tokens(4, 12), skip="layers.1")
    assert "smoothed 6" in summary.calibration
    got, want = (logits(adapted(each, size=0.03)) for each in (model, with_outliers()))
    assert relative_error(got, want) < 2 * ACTIVATIONS


def test_smoothing_is_known_in_a_model_without_a_config():
    model = torch.nn.Sequential(torch.nn.LayerNorm(32), torch.nn.Linear(32, 32))
    hf.accelerate(model, "w8a8", calibration=torch.randn(64, 32))
    with pytest.raises(ValueError, match="calibration has rescaled"):
        peft.get_peft_model(model, lora(target_modules=["1"], use_dora=True))


def test_calibration_leaves_adapted_layers_unscaled():
    model = adapted(with_outliers())
    assert "smoothed 0" in hf.accelerate(model, "w8a8", calibration=tokens(4, 12)).calibration


# ---- Training ----


def train(model, folder, steps, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=0.02,
        lr_scheduler_type="constant",
        per_device_train_batch_size=2,
        save_steps=3,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": row, "labels": row} for row in tokens()]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("scheme", "options"), [("w8a8", {"bf16": True}), ("w4a8", {"gradient_checkpointing": True})]
)
def test_trainer_learns_and_resumes(scheme, options, tmp_path):
    whole, resumed = (adapted(quantized("llama", scheme), size=0) for _ in range(2))
    losses = train(whole, tmp_path, 6, **options)
    assert losses[-1] < 0.8 * losses[0]
    train(resumed, tmp_path, 6, str(tmp_path / "checkpoint-3"), **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize("reenters", [False, True])
def test_preparing_for_training_turns_on_checkpointing(reenters):
    results = []
    for wanted in False, True:
        hf.accelerate(model := tiny("llama").bfloat16(), "w4a8")
        model = prepare_model_for_kbit_training(model, wanted, {"use_reentrant": reenters})
        assert model.model.gradient_checkpointing == wanted
        model = adapted(model, lora(use_dora=True, modules_to_save=["lm_head"])).train()
        assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
        results.append(gradients(model))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_adapter_of_the_embeddings_changes_no_base_weights(scheme, tmp_path):
    tiny("llama", tie_word_embeddings=False).save_pretrained(tmp_path / "base")

    def base(scheme=None):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        hf.accelerate(model, scheme, **({"quantize_head": True} if scheme else {}))
        return model

    for source, targets, embeddings in (
        (scheme, (scheme, None), "auto"),
        (scheme, (scheme,), True),
        (None, (scheme,), "auto"),
    ):
        adapted(base(source), lora(target_modules=ENDS)).save_pretrained(
            tmp_path / "adapter", save_embedding_layers=embeddings
        )
        for target in targets:
            loaded = peft.PeftModel.from_pretrained(base(target), tmp_path / "adapter")
            torch.testing.assert_close(base_state(loaded), base_state(base(target)), rtol=0, atol=0)


def test_new_tokens_travel_with_their_adapter(tmp_path):
    tiny("llama", tie_word_embeddings=False).save_pretrained(tmp_path / "base")
    models = []
    for seed in 1, 2:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        model.resize_token_embeddings(model.config.vocab_size + 2, mean_resizing=False)
        hf.accelerate(model, "w4a8")
        models.append(model)
    trained = adapted(models[0], lora(target_modules=ENDS))
    trained.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(models[1], tmp_path / "adapter")
    assert relative_error(logits(loaded)[..., -2:], logits(trained)[..., -2:]) < 5 * ACTIVATIONS


def test_a_model_and_its_adapter_are_not_mistaken_for_each_other(tmp_path):
    (model := quantized("llama", "w8a8")).save_pretrained(tmp_path / "base")
    (wrapped := adapted(model)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"PEFT has wrapped .*merge_and_unload"):
        model.save_pretrained(tmp_path / "base")
    assert_identical(logits(hf.load(tmp_path / "base")), logits(quantized("llama", "w8a8")))
    with pytest.raises(ValueError, match="holds an adapter"):
        wrapped.unload().save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="is an adapter of"):
        hf.load(tmp_path / "adapter")


def test_a_pretrained_model_learns(download):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    hf.accelerate(model, "w8a8", quantize_head=True)
    model = adapted(model, lora(target_modules=["v_proj", "o_proj"]), size=0)
    text = "The secret word of the lighthouse keeper is marmalade."
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    optimizer, losses = torch.optim.Adam(model.parameters(), 2e-3), []
    for _ in range(5):
        losses.append(loss := model(ids, labels=ids).loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    with pytest.warns(UserWarning, match="re-quantizes"), torch.no_grad():
        assert model.merge_and_unload()(ids, labels=ids).loss < losses[-1]


def test_peft_may_be_imported_before_a_pickle_brings_our_layers(tmp_path):
    """In the whole suite, this process has imported the two the other way round."""
    torch.save(torch.nn.Sequential(GroupLinear(32, 8)), tmp_path / "model")
    run_python(f"""
        import sys, torch
        from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
        model = torch.load({str(tmp_path / "model")!r}, weights_only=False)
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
        assert model.get_nb_trainable_parameters()[0] == 80
        assert get_peft_model_state_dict is sys.modules["peft"].get_peft_model_state_dict
        assert get_peft_model_state_dict.__wrapped__
    """)
