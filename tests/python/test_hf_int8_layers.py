"""QuantLinear and the int8 experts under what PyTorch does to any module."""

import copy
import inspect
import itertools
import pickle
import sys

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

from hf_models import FUSES_COMPRESSORS, logits, tiny, tokens
from opwright import hf
from opwright.hf.layers import _amx, _experts, _linear, _swap
from support import assert_identical
from test_hf import OurOps

# Plain, transposed with biases, and without a gate.
EXPERTS = ["mixtral", "gpt_oss", "nemotron_h"]


def accelerated(model, *arguments, **options):
    hf.accelerate(model, *arguments, **options)
    return model


def shaken(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def snapshot(module):
    return copy.deepcopy(module.state_dict())


def experts_of(model):
    return next(m for m in model.modules() if type(m).__name__.endswith("Experts"))


def routes(rows=5):
    index = torch.arange(2 * rows).view(rows, 2) % 4
    source = torch.Generator().manual_seed(rows)
    return torch.randn(rows, 32, generator=source), index, torch.rand(rows, 2, generator=source)


@pytest.fixture(params=["linear", *EXPERTS])
def sample(request):
    """An int8 layer, another with other weights, and arguments for them."""
    is_linear = request.param == "linear"
    models = [shaken(tiny("llama" if is_linear else request.param)) for _ in range(2)]
    for model in (models[0], shaken(models[1])):
        hf.accelerate(model, "w8a8")
    if is_linear:
        return *(model.model.layers[0].mlp.up_proj for model in models), routes()[:1]
    return *map(experts_of, models), routes()


def gradient(function, x, *others):
    x = x.clone().requires_grad_()
    function(x, *others).square().sum().backward()
    return x.grad


# ---- Loading ----


def spoil(how, floats, codes):
    scales = [key for key in codes if key.endswith("_scale")]
    last = scales[-1]
    return {
        "floats": floats,
        "floats beside scales": codes | {last[:-6]: codes[last[:-6]].float()},
        "no scales": {key: value for key, value in codes.items() if key not in scales},
        "no codes": {key: value for key, value in codes.items() if f"{key}_scale" not in scales},
        "another shape": codes | {last: codes[last].flatten()},
        "integer scales": codes | {last: codes[last].int()},
    }[how]


FAULTS = {
    "floats": "must be int8",
    "floats beside scales": "must be int8",
    "no scales": "must be loaded together",
    "no codes": "must be loaded together",
    "another shape": "size mismatch",
    "integer scales": "must be floats",
}


@pytest.mark.parametrize("kind", [*EXPERTS, "gpt2", "mamba2"])
def test_a_state_dict_that_does_not_fit_changes_no_part_of_the_model(kind):
    whole, other = accelerated(tiny(kind), "w8a8"), shaken(tiny(kind))
    floats, before = copy.deepcopy(other), snapshot(whole)
    hf.accelerate(other, "w8a8")
    copies = whole, copy.deepcopy(whole), pickle.loads(pickle.dumps(whole))
    for model, how, assign in itertools.product(copies, FAULTS, (False, True)):
        for part in (lambda m: m, lambda m: m.base_model):
            state = spoil(how, part(floats).state_dict(), part(other).state_dict())
            with pytest.raises(RuntimeError, match=FAULTS[how]):
                part(model).load_state_dict(state, strict=False, assign=assign)
        assert_identical(model.state_dict(), before)
    whole.load_state_dict(other.state_dict())
    assert_identical(logits(whole), logits(other))


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_alone_loads_all_or_nothing(sample, assign):
    layer, other, arguments = sample
    before, codes = snapshot(layer), snapshot(other)
    floats = {key: value.float() for key, value in codes.items() if not key.endswith("_scale")}
    for how, words in FAULTS.items():
        with pytest.raises(RuntimeError, match=words):
            layer.load_state_dict(spoil(how, floats, codes), strict=False, assign=assign)
        assert_identical(layer.state_dict(), before)
    layer.load_state_dict({}, strict=False, assign=assign)
    wide = {key: t.double() if key.endswith("_scale") else t for key, t in codes.items()}
    layer.load_state_dict(wide, assign=assign)
    assert_identical(layer.state_dict(), codes)
    assert_identical(layer(*arguments), other(*arguments))


@pytest.mark.parametrize("options", [{}, {"quantize": "w8a8", "skip": ["o_proj"]}])
def test_codes_are_not_loaded_into_floats(options):
    model, codes = accelerated(tiny("mixtral"), **options), accelerated(tiny("mixtral"), "w8a8")
    model.get_input_embeddings().weight.data.add_(1)
    before = snapshot(model)
    state = {key: t for key, t in codes.state_dict().items() if "o_proj.weight_scale" not in key}
    with pytest.raises(RuntimeError, match="int8 codes, but its layer is not quantized"):
        model.load_state_dict(state, strict=False)
    if not options:
        with pytest.raises(RuntimeError, match="int8 codes, but its layer is not quantized"):
            experts_of(model).load_state_dict(experts_of(codes).state_dict(), strict=False)
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("place", ["", "model.layers.1"])
def test_a_hook_may_make_a_state_dict_fit(place):
    model, other = (accelerated(m, "w8a8") for m in (tiny("mixtral"), shaken(tiny("mixtral"))))
    state = other.state_dict()
    key = "model.layers.1.self_attn.o_proj.weight"
    codes = state.pop(key)
    model.get_submodule(place).register_load_state_dict_pre_hook(
        lambda _, state, *__: state.update({key: codes})
    )
    model.load_state_dict(state)
    assert_identical(logits(model), logits(other))


def test_a_restored_model_keeps_no_check():
    model = accelerated(tiny("mixtral"))
    assert b"_state_dicts" not in pickle.dumps(model)
    hf.restore(model)
    assert b"opwright" not in pickle.dumps(model)


# ---- Writing in place ----


def by_rows(place, value):
    for at, row in enumerate(value):
        place[at] = row


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda place, value: place.copy_(value),
        lambda place, value: place.data.copy_(value),
        lambda place, value: torch._foreach_copy_([place], [value]),
        lambda place, value: torch.mul(value, 1, out=place),
        by_rows,
    ],
    ids=["copy_", "data", "foreach", "out=", "rows"],
)
def test_a_write_to_a_state_dict_reaches_the_layer(sample, mode, write):
    layer, other, arguments = sample
    with mode():
        for key, value in other.state_dict().items():
            write(layer.state_dict()[key], value)
    assert_identical(layer(*arguments), other(*arguments))


def test_a_state_dict_follows_the_layer(sample):
    """Or it would pair old codes with new scales."""
    layer, other, _ = sample
    for read in (dict, copy.deepcopy, lambda state: pickle.loads(pickle.dumps(state))):
        state, new = layer.state_dict(), snapshot(other)
        other.load_state_dict(state)
        layer.load_state_dict(new)
        assert_identical(dict(read(state)), dict(new))


FLOAT_WRITES = (
    lambda codes: codes.copy_(torch.rand(codes.shape)),
    lambda codes: codes.data.copy_(torch.rand(codes.shape)),
    lambda codes: codes.mT[0].copy_(torch.tensor(0.5)),
    lambda codes: codes.__setitem__(0, 0.5),
    lambda codes: torch._foreach_copy_([codes], [torch.rand(codes.shape)]),
    lambda codes: torch.nn.init.constant_(codes, 0.5),
    torch.nn.init.ones_,
)


def assigned(layer):
    layer.load_state_dict(snapshot(layer), assign=True)
    return layer


def test_floats_are_not_written_into_codes(sample):
    layer, before = sample[0], snapshot(sample[0])
    pickled = pickle.loads(pickle.dumps(layer))
    changed = (change(copy.deepcopy(layer)) for change in (assigned, through_meta, by_swapping))
    for each in (layer, copy.deepcopy(layer), pickled, *changed):
        tensors = *each.state_dict().values(), *each.parameters()
        places = [tensor for tensor in tensors if tensor.dtype == torch.int8]
        assert places
        for codes, write in itertools.product(places, FLOAT_WRITES):
            with pytest.raises(RuntimeError, match="cannot take floats"):
                write(codes)
        assert_identical(each.state_dict(), before)


def test_a_quantized_model_is_unfrozen_but_for_its_codes():
    model = accelerated(tiny("gpt_oss"), "w8a8").requires_grad_(False).requires_grad_(True)
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {
        (torch.float32, True),
        (torch.int8, False),
    }


# ---- Converting, copying and differentiating ----


def through_meta(layer):
    state = snapshot(layer)
    layer.to("meta").to_empty(device="cpu").load_state_dict(state)
    return layer


def by_swapping(layer):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        layer.load_state_dict(snapshot(layer))
        return layer.float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


HARMLESS = {
    "double and back": lambda layer: layer.double().float(),
    "type and back": lambda layer: layer.type(torch.float64).type(torch.FloatTensor),
    "deepcopy": copy.deepcopy,
    "share_memory": lambda layer: layer.share_memory(),
    "freeze": lambda layer: layer.requires_grad_(False),
    "unfreeze": lambda layer: torch.nn.Sequential(layer).requires_grad_(True)[0],
    "to_empty": through_meta,
    "swap": by_swapping,
    "checkpoint": lambda layer: lambda *a: checkpoint(layer, *a, use_reentrant=False),
    "reentrant checkpoint": lambda layer: lambda *a: checkpoint(layer, *a, use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_results_and_gradients_stay(sample):
    layer, _, arguments = sample
    want = layer(*arguments), gradient(layer, *arguments)
    for change in HARMLESS.values():
        changed = change(copy.deepcopy(layer))
        assert_identical((changed(*arguments), gradient(changed, *arguments)), want)


@torch.no_grad()
def test_it_compiles_and_is_exported(sample):
    layer, _, arguments = sample
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for program in (compiled, torch.export.export(layer, arguments).module()):
        assert_identical(program(*arguments), layer(*arguments))


def test_a_cast_converts_only_biases(sample):
    layer, _, (x, *others) = sample
    before = snapshot(layer)
    want = {key: t.half() if key.endswith("bias") else t for key, t in before.items()}
    for cast in (layer.half, lambda: layer.type(torch.float16), lambda: layer.to(torch.float16)):
        assert_identical(dict(cast().state_dict()), want)
        assert layer(x.half(), *others).dtype == torch.float16


def test_a_functional_call_uses_its_weights_in_both_passes(sample):
    layer, other, arguments = sample
    before = snapshot(layer)
    for state in (other.state_dict(), dict([*other.named_parameters(), *other.named_buffers()])):

        def call(*arguments, state=state):
            return torch.func.functional_call(layer, state, arguments)

        assert_identical(call(*arguments), other(*arguments))
        assert_identical(gradient(call, *arguments), gradient(other, *arguments))
        assert_identical(layer.state_dict(), before)


def test_the_backward_pass_has_the_weights_of_the_forward_pass(sample):
    layer, other, (x, *others) = sample
    want, before = gradient(layer, x, *others), snapshot(layer)
    loss = layer(x.requires_grad_(), *others).square().sum()
    layer.load_state_dict(snapshot(other), assign=True)
    loss.backward()
    assert_identical(x.grad, want)
    loss = layer(x, *others).sum()
    layer.load_state_dict(before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


# ---- Other processes ----


def serve(model, pipe):
    while pipe.recv():
        pipe.send(logits(model).numpy())


def test_a_spawned_process_shares_the_model():
    model, other = (accelerated(m, "w8a8") for m in (tiny("mixtral"), shaken(tiny("mixtral"))))
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(model, theirs), daemon=True)
    process.start()
    theirs.close()
    for state in (snapshot(model), other.state_dict()):
        model.load_state_dict(state)
        ours.send(True)
        torch.testing.assert_close(torch.from_numpy(ours.recv()), logits(model))
    ours.send(False)
    process.join()


# ---- Ctrl-C ----


def interrupted(function, step):
    """Whether it got as far as that many bytecodes of the code that changes a module."""
    watched = _experts.quantize.__code__, _swap.swap.__code__, _swap.unswap.__code__
    steps, before = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        frame.f_trace_opcodes = frame.f_code in watched
        if event == "opcode" and next(steps) == step:
            raise KeyboardInterrupt
        return trace if frame.f_code in watched else None

    sys._getframe().f_trace_opcodes = True  # Python 3.12 sends none unless a frame has asked
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_an_interrupt_leaves_experts_old_or_new():
    start = torch.nn.ModuleList([experts_of(tiny("mixtral"))])
    plain, floats, codes = (copy.deepcopy(start) for _ in range(3))
    hf.accelerate(floats), hf.accelerate(codes, "w8a8")
    wholes = {type(m[0]): (m.state_dict(), m[0](*routes())) for m in (plain, floats, codes)}
    seen = set()
    for step in itertools.count():
        model = copy.deepcopy(start)
        if not interrupted(lambda: hf.accelerate(model, "w8a8"), step):  # noqa: B023
            break
        seen.add(type(model[0]))
        assert_identical((model.state_dict(), model[0](*routes())), wholes[type(model[0])])
        hf.accelerate(model, "w8a8")
        assert_identical(model.state_dict(), codes.state_dict())
    assert seen == wholes.keys()


# ---- AMX ----


@pytest.mark.parametrize(
    ("dtype", "rows", "is_ours"),
    [(torch.bfloat16, 8, True), (torch.bfloat16, 64, False), (torch.float32, 64, True)],
)
def test_amx_gets_the_16_bit_products_of_many_rows(monkeypatch, dtype, rows, is_ours):
    monkeypatch.setattr(_amx, "_DTYPES", {torch.bfloat16})
    monkeypatch.setitem(_linear._MAX_ROWS, dtype, 1000)
    experts, linear = experts_of(tiny("mixtral")), torch.nn.Linear(512, 256)
    hf.accelerate(torch.nn.ModuleList([experts, linear]).to(dtype))
    x, index, weights = routes(rows)
    with torch.no_grad(), OurOps() as ops:
        experts(x.to(dtype), index, weights.to(dtype))
        linear(torch.randn(rows, 512, dtype=dtype))
    assert ops.seen == ["moe_experts", "linear"] * is_ours


@pytest.mark.skipif(not FUSES_COMPRESSORS, reason="needs transformers 5.26")
def test_amx_gets_the_prompt_of_a_compressor_whose_cache_we_continue(monkeypatch):
    monkeypatch.setattr(_amx, "_DTYPES", {torch.float32})  # in which the results can be compared
    model, ids = accelerated(tiny("deepseek_v4")), tokens(2, 24)
    cache = transformers.DynamicCache(config=model.config)
    takes = inspect.signature(model.forward).parameters
    options = {"cache" if "cache" in takes else "past_key_values": cache, "use_cache": True}
    got, counts = [], []
    for piece in ids.split([9, 1, 1, 1, 10, 2], 1):
        with OurOps() as ops:
            got.append(logits(model, piece, **options))
        counts.append(ops.seen.count("compressor"))
    assert counts == [0, 3, 3, 3, 0, 3]
    want = logits(tiny("deepseek_v4"), ids)
    torch.testing.assert_close(torch.cat(got, 1), want, rtol=0, atol=1e-4)
