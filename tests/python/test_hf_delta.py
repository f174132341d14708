"""The models of the delta rule under `accelerate`, on the module path."""

import copy
import functools
import inspect
import pickle
import sys

import pytest
import torch
import transformers
from transformers import cache_utils

import hf_delta_models
from hf_delta_models import IMAGE_TOKEN, MULTIMODAL, TEXT
from hf_models import relative_error
from opwright import hf
from support import assert_identical
from test_hf import OurOps, assert_close, continue_with

pytestmark = pytest.mark.usefixtures("module_path")

KDA = "kimi_linear", "bailing_hybrid", "glm5_next"
every_type = pytest.mark.parametrize("kind", [*TEXT, "glm5_next"])
both_rules = pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear"])
keeps_old_states = pytest.mark.skipif(
    not hasattr(transformers.Cache, "get_recurrent_states_to_keep"),
    reason="this version of transformers cannot roll a recurrent state back",
)

_original = functools.cache(hf_delta_models.tiny)


def tiny(kind):
    return copy.deepcopy(_original(kind))


@functools.cache
def _accelerated(kind):
    model = tiny(kind)
    return model, hf.accelerate(model)


def pair(kind):
    return copy.deepcopy(_accelerated(kind)[0]), tiny(kind)


def mixer_of(model):
    return next(module for module in model.modules() if hasattr(module, "conv1d"))


def tokens(rows=2, length=21):
    source = torch.Generator().manual_seed(length)
    return torch.randint(2, IMAGE_TOKEN, (rows, length), generator=source)


@torch.no_grad()
def logits(model, ids=None, **options):
    return model(tokens() if ids is None else ids, **options).logits


def generate(model, ids, **options):
    return model.generate(
        ids,
        max_new_tokens=6,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )


def assert_generate_alike(models, ids, **options):
    got, want = (generate(model, ids, **options) for model in models)
    assert_identical(got.sequences, want.sequences)
    assert_close(got.logits, want.logits)


def assert_same_gradients(ours, theirs):
    for (name, got), want in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None), name
        if want.grad is not None:
            bound = 1e-4 * want.grad.abs().max() + 1e-9
            assert (got.grad - want.grad).abs().max() <= bound, name


def new_cache(model):
    return transformers.DynamicCache(config=model.config)


def cache_keyword(module):
    takes = inspect.signature(module.forward).parameters
    return next(name for name in ("cache", "cache_params", "past_key_values") if name in takes)


# ---- Every type ----


@every_type
def test_prompts_and_padded_generation(kind):
    ours, theirs = pair(kind)
    assert_close(logits(ours, tokens(1, 70)), logits(theirs, tokens(1, 70)))
    mask = torch.arange(9) >= torch.tensor([[0], [4], [8]])
    with OurOps() as ops:
        assert_generate_alike((ours, theirs), tokens(3, 9) * mask, attention_mask=mask.long())
    prompt = "chunk_kda" if kind in KDA else "chunk_gated_delta_rule"
    names = prompt, "causal_conv1d_fn", "delta_rule_update", "causal_conv1d_update"
    assert [ops.seen.count(name) for name in names] == [1, 1, 5, 5]


@every_type
def test_gradients_with_padding(kind):
    ours, theirs = pair(kind)
    mask = torch.arange(21) >= torch.tensor([[0], [6]])
    labels = tokens().where(mask.roll(1, 1) & mask, -100)
    with OurOps() as ops:
        for model in (ours, theirs):
            model.train()(tokens(), attention_mask=mask.long(), labels=labels).loss.backward()
    assert_same_gradients(ours, theirs)
    rule = "chunk_kda" if kind in KDA else "chunk_gated_delta_rule"
    assert {f"{rule}_grad", "causal_conv1d_fn_grad", "rmsnorm_gated_grad"} <= set(ops.seen)


@every_type
def test_the_summary_names_the_mixer_and_its_norm_and_restore_undoes_them(kind):
    (ours, theirs), labels = pair(kind), _accelerated(kind)[1].replaced.values()
    rule = "Kimi delta attention" if kind in KDA else "gated delta rule"
    assert {f"{rule} and convolution", "gated RMS norm"} <= set(labels)
    hf.restore(ours)
    assert list(map(type, ours.modules())) == list(map(type, theirs.modules()))


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_prompt_with_an_image(kind):
    models, ids = pair(kind), tokens(1, 12)
    ids[0, 3:7] = IMAGE_TOKEN
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    if "mm_token_type_ids" in inspect.signature(models[1].forward).parameters:
        image["mm_token_type_ids"] = (ids == IMAGE_TOKEN).int()
    with OurOps() as ops:
        assert_generate_alike(models, ids, **image)
    assert "delta_rule_update" in ops.seen


# ---- Caches ----


@both_rules
@pytest.mark.parametrize("with_grad", [False, True])
def test_a_cache_continues_in_pieces_and_after_restore(kind, with_grad):
    ours, theirs = pair(kind)
    cache, pieces = new_cache(ours), []
    for index, places in enumerate(torch.arange(40).split([1, 2, 1, 9, 1, 14, 1, 11])):
        if index == 6:
            hf.restore(ours)
        with torch.set_grad_enabled(with_grad):
            pieces.append(continue_with(ours, cache, tokens(2, 40), places))
    assert_close(torch.cat(pieces, 1), logits(theirs, tokens(2, 40)))


@both_rules
def test_gradients_pass_through_a_cache(kind):
    ours, theirs = (mixer_of(model) for model in pair(kind))
    x, grad = torch.randn(2, 2, 12, 32)
    options = {cache_keyword(theirs): new_cache(_original(kind))}
    torch.cat([ours(piece, **options) for piece in x.split([6, 1, 5], 1)], 1).backward(grad)
    theirs(x).backward(grad)
    assert_same_gradients(ours, theirs)


@both_rules
def test_beam_search(kind):
    assert_generate_alike(pair(kind), tokens(2, 7), num_beams=3)


@both_rules
@keeps_old_states
@torch.no_grad()
def test_a_cache_that_records_its_past_rolls_back(kind):
    ours, theirs = pair(kind)
    ids, cache = tokens(2, 20), new_cache(ours)
    want = logits(theirs, ids)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    # With three tokens or fewer, the chunked rule gets none.
    for first, end, dropped in (0, 2, 0), (2, 9, 2), (7, 8, 1), (7, 10, 3), (7, 20, 0):
        assert_close(continue_with(ours, cache, ids, torch.arange(first, end)), want[:, first:end])
        cache.crop(-dropped)


@both_rules
@keeps_old_states
def test_generation_with_draft_tokens(kind):
    ids = tokens(1, 4).repeat(1, 3)
    ours, theirs = pair(kind)
    got = generate(ours, ids, prompt_lookup_num_tokens=3)
    assert_identical(got.sequences, generate(theirs, ids).sequences)


@torch.no_grad()
def test_a_cache_layer_with_its_own_update_still_has_the_old_state():
    class Watching(cache_utils.LinearAttentionLayer):
        def update_recurrent_state(self, new, *args, **kwargs):
            self.has_moved = not torch.equal(new, self.recurrent_states[0])
            return super().update_recurrent_state(new, *args, **kwargs)

    model = pair("qwen3_5_text")[0]
    cache = new_cache(model)
    continue_with(model, cache, tokens(), torch.arange(5))
    cache.layers[0].__class__ = Watching
    continue_with(model, cache, tokens(), torch.arange(5, 6))
    assert cache.layers[0].has_moved


# ---- Packed samples ----

_EDGES = torch.tensor([0, 5, 6, 6, 11, 22], dtype=torch.int32)
_PACKINGS = {"cu_seqlens": _EDGES, "cu_seq_lens_q": _EDGES}
_PACKINGS |= {"seq_idx": torch.arange(5).repeat_interleave(_EDGES.diff())}


@both_rules
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("keyword", _PACKINGS)
def test_packed_samples_are_as_if_alone(kind, keyword, rows):
    ours, theirs = (mixer_of(model) for model in pair(kind))
    x, grad = torch.randn(2, 1, 22, 32)
    packing = _PACKINGS[keyword].view(rows, -1) if keyword == "seq_idx" else _PACKINGS[keyword]
    got = ours(x.view(rows, -1, 32), **{keyword: packing}).view_as(x)
    want = torch.cat([theirs(sample) for sample in x.split([5, 1, 5, 11], 1)], 1)
    assert_close(got, want)
    torch.autograd.backward((got, want), (grad, grad))
    assert_same_gradients(ours, theirs)


@both_rules
@torch.no_grad()
def test_a_cache_goes_into_the_first_packed_sample_and_out_of_the_last(kind):
    ours, theirs = (mixer_of(model) for model in pair(kind))
    x, options = torch.randn(1, 30, 32), {cache_keyword(theirs): new_cache(_original(kind))}
    before, packed, after = x.split([7, 22, 1], 1)
    edges = torch.tensor([0, 5, 20, 22])
    got = [ours(before, **options), ours(packed, cu_seq_lens_q=edges, **options)]
    got.append(ours(after, **options))
    want = [theirs(sample) for sample in x.split([7 + 5, 15, 2 + 1], 1)]
    assert_close(torch.cat(got, 1), torch.cat(want, 1))


@pytest.mark.parametrize("kind", ["qwen3_next", "kimi_linear"])
@pytest.mark.parametrize("option", ["return_flash_attn_kwargs", "return_seq_idx"])
def test_a_batch_of_the_flattening_collator(kind, option):
    ours, theirs = pair(kind)
    samples = [tokens(1, length) for length in (9, 3, 14)]
    collate = transformers.DataCollatorWithFlattening(**{option: True})
    batch = collate([{"input_ids": sample[0].tolist()} for sample in samples])
    want = torch.cat([logits(theirs, sample) for sample in samples], 1)
    assert_close(ours(**batch, use_cache=False).logits, want)


@pytest.mark.parametrize("edges", [[0, 4], [1, 8], [0, 5, 3, 8], [[0, 8]], []])
def test_wrong_edges_are_refused(edges):
    mixer = mixer_of(pair("qwen3_5_text")[0])
    with pytest.raises(ValueError, match="`cu_seq_lens_q` must ascend from 0 to the 8 tokens"):
        mixer(torch.randn(1, 8, 32), cu_seq_lens_q=torch.tensor(edges))


def test_packing_that_cannot_be_honoured_is_refused():
    model = pair("qwen3_5_text")[0]
    mixer, x, cache = mixer_of(model), torch.randn(1, 22, 32), new_cache(model)
    with pytest.raises(ValueError, match=r"`seq_idx` must be \[1, 22\], got \[22\]"):
        mixer(x, seq_idx=_PACKINGS["seq_idx"])
    cache.activate_past_recording()
    with pytest.raises(ValueError, match="a cache that records its past"):
        mixer(x, cache, cu_seq_lens_q=_EDGES)


# ---- What PyTorch does to a model ----


@pytest.mark.parametrize("kind", ["qwen3_5_text", "olmo_hybrid", "kimi_linear", "bailing_hybrid"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
def test_half_precision_is_as_near_to_float32_as_in_transformers(kind, precision):
    def logits_and_gradients(model, autocasts):
        with torch.autocast("cpu", enabled=autocasts):
            out = model(ids, labels=ids, use_cache=False)
        (256 * out.loss).backward()
        gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        return out.logits.detach(), torch.cat(gradients)

    ids, autocasts = tokens(2, 40), precision == "autocast"
    ours, theirs = (
        model.to(getattr(torch, precision.replace("autocast", "float32"))) for model in pair(kind)
    )
    want = logits_and_gradients(copy.deepcopy(theirs).float(), autocasts=False)
    got, narrow = (logits_and_gradients(model, autocasts) for model in (ours, theirs))
    for mine, other, right in zip(got, narrow, want, strict=True):
        assert mine.dtype == other.dtype
        assert relative_error(mine, right) < 1.5 * relative_error(other, right)

    cache, pieces = new_cache(ours), torch.arange(40).split([24, 10] + [1] * 6)
    with torch.no_grad(), torch.autocast("cpu", enabled=autocasts):
        decoded = torch.cat([continue_with(ours, cache, ids, places) for places in pieces], 1)
    error, their_error = (relative_error(x[:, 24:], want[0][:, 24:]) for x in (decoded, narrow[0]))
    assert error < 1.5 * their_error


@both_rules
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(kind, use_reentrant):
    ours, theirs = pair(kind)
    ours.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    for model in (ours, theirs):
        model.train()(tokens(), labels=tokens()).loss.backward()
    assert_same_gradients(ours, theirs)


@both_rules
def test_copies_and_pickles_stay_accelerated(kind):
    model = pair(kind)[0]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(mixer_of(twin)) is type(mixer_of(model))
        assert_identical(logits(twin), logits(model))


def test_a_mixer_compiles_whole():
    kind = "qwen3_5_text"

    def run(mixer):
        options = {cache_keyword(mixer_of(_original(kind))): new_cache(_original(kind))}
        with torch.no_grad():
            ours(x, **options)
            steps = [mixer(token, **options) for token in x[:, :2].split(1, 1)]
        out = mixer(x, cu_seq_lens_q=_EDGES)
        return steps, out, torch.autograd.grad(out.square().sum(), list(ours.parameters()))

    ours, x = mixer_of(pair(kind)[0]), torch.randn(1, 22, 32)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(run(compiled), run(ours))


@both_rules
def test_a_mixer_converted_later_runs_its_own_code(kind):
    ours, theirs = (mixer_of(model).double() for model in pair(kind))
    x = torch.randn(2, 5, 32, dtype=torch.float64)
    assert_identical(ours(x), theirs(x))


@pytest.mark.parametrize("change", ["another scale", "other groups", "another eps"])
def test_unknown_code_is_left_alone_and_reported(change, monkeypatch):
    model = tiny("qwen3_5_text")
    source = sys.modules[type(model).__module__]
    rule = source.torch_chunk_gated_delta_rule

    def changed(query, key, value, **kwargs):
        if change == "another scale":
            return rule(query, key, 2 * value, **kwargs)
        ratio = value.shape[2] // key.shape[2]
        return rule(query.repeat(1, 1, ratio, 1), key.repeat(1, 1, ratio, 1), value, **kwargs)

    if change == "another eps":
        monkeypatch.setattr(
            source, "l2norm", lambda x, **_: torch.nn.functional.normalize(x, dim=-1)
        )
    else:
        monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", changed)
    want, left = logits(model), hf.accelerate(model).left
    reason = "its `torch_chunk_gated_delta_rule` is not the one that we know"
    assert left == {"model.layers.0.linear_attn": reason}
    assert_close(logits(model), want)


# ---- Quantized ----


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lara_mini", "olmo_hybrid", "kimi_linear"])
def test_smoothing_keeps_the_function(kind, monkeypatch):
    monkeypatch.setattr("opwright.hf.quantize._convert.to_int8", lambda *_, **__: None)
    model = pair(kind)[0]
    for name, parameter in model.named_parameters():
        if "norm" in name and parameter.dim() == 1:
            parameter.data[3] = 30
    want = logits(model)
    assert "smoothed 0" not in hf.accelerate(model, "w8a8", calibration=tokens(2, 16)).calibration
    assert_close(logits(model), want)


@pytest.mark.filterwarnings("ignore:restore")
@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5", "kimi_linear"])
@pytest.mark.parametrize(("scheme", "bound"), [("w8a8", 0.05), ("w4a8", 0.3)])
def test_a_quantized_model_is_near_and_survives_saving(kind, scheme, bound, tmp_path):
    model = tiny(kind)
    want = logits(model)
    left = hf.accelerate(model, scheme, calibration=tokens(2, 16)).left
    assert set(left.values()) == {"not quantized: it is a gate"}
    got = logits(model)
    assert relative_error(got, want) < bound
    model.save_pretrained(tmp_path)
    loaded = hf.load(tmp_path)
    assert type(mixer_of(loaded)) is type(mixer_of(model))
    assert_identical(generate(loaded, tokens()).logits, generate(model, tokens()).logits)
    hf.restore(model)  # now transformers' code runs between the same quantized layers
    assert relative_error(got, logits(model)) < 0.01
