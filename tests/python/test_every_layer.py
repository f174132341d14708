"""Every layer of opwright.nn under PyTorch's mechanisms: each gives the plain result, or raises."""

import copy
import functools
import io
import itertools
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

from moe_ranks import on_ranks
from opwright import nn
from support import assert_identical

WIDTH = 16
MAMBA = {"d_model": WIDTH, "d_state": 8, "headdim": 8}
SAMPLES = {
    "compressor": functools.partial(nn.Compressor, WIDTH, 8, 2, 2, rope_dim=4),
    "group_linear": functools.partial(nn.GroupLinear, WIDTH, 24, group_size=16),
    "mamba": functools.partial(nn.Mamba, WIDTH, 8, dt_rank=4),
    "mamba2": functools.partial(nn.Mamba2, **MAMBA),
    "mamba3": functools.partial(nn.Mamba3, **MAMBA, is_outproj_norm=True),
    "mamba3_mimo": functools.partial(nn.Mamba3, **MAMBA, is_mimo=True, mimo_rank=2),
    "moe": functools.partial(nn.MoE, WIDTH, 8, 8, selection_bias=True, capacity_factor=1.0),
    "prelu": functools.partial(nn.PReLU, WIDTH, data_format="NLC"),
    "quant_linear": functools.partial(nn.QuantLinear, WIDTH, 24),
}
every_layer = pytest.mark.parametrize("name", SAMPLES)
every_layer_with_a_state = pytest.mark.parametrize(
    "name", [name for name, sample in SAMPLES.items() if hasattr(sample.func, "new_state")]
)
both_checkpoints = pytest.mark.parametrize("use_reentrant", [False, True])


def test_every_layer_has_a_sample():
    classes = {getattr(nn, name) for name in nn.__all__}
    layers = {cls for cls in classes if issubclass(cls, torch.nn.Module)}
    # The embedding takes ids, so it is in test_group_layers.py.
    # The norms ignore autocast, as torch's do, and are in test_mamba_ssm.py.
    others = {nn.GroupEmbedding, nn.RMSNorm, nn.RMSNormGated}
    assert {sample.func for sample in SAMPLES.values()} == layers - others


def changed(value):
    if value.is_floating_point():
        return value + torch.rand_like(value) / 10
    if value.dtype == torch.int64:  # a format
        return value
    return torch.randint_like(value, *((-9, 10) if value.dtype == torch.int8 else (0, 256)))


def make(name):
    """No two calls give the same values, and none is a default."""
    layer = SAMPLES[name]()
    layer.load_state_dict({key: changed(value) for key, value in layer.state_dict().items()})
    return layer


def tokens(length=7):
    return torch.randn(2, length, WIDTH)


def outcome(layer, x, call=None):
    """The output and all gradients of a training step."""
    layer.zero_grad()
    x = x.clone().requires_grad_()
    out = (call or layer)(x)
    (out * torch.arange(out.numel()).view(out.shape).cos()).sum().backward()
    grads = {name: p.grad.clone() for name, p in layer.named_parameters() if p.requires_grad}
    return {"out": out.detach(), "x": x.grad, **grads}


def assert_same_layer(got, want, dtype=torch.float32):
    x = tokens().to(dtype)
    assert_identical(got.state_dict(), want.state_dict())
    assert_identical(outcome(got, x), outcome(want, x))


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


# ---- Activation checkpointing ----


@every_layer
@both_checkpoints
@pytest.mark.parametrize("autocasts", [False, True])
def test_checkpointing(name, use_reentrant, autocasts):
    layer, x = make(name), tokens()
    plain, recomputed = (
        torch.autocast("cpu", enabled=autocasts)(call)
        for call in (
            lambda x: layer(x),
            lambda x: checkpoint(layer, x, use_reentrant=use_reentrant),
        )
    )
    assert_identical(outcome(layer, x, recomputed), outcome(layer, x, plain))


@every_layer_with_a_state
@pytest.mark.parametrize(
    ("use_reentrant", "how"),
    [
        *itertools.product([False, True], ["sequence", "token", "without gradients"]),
        (False, "compiled"),
    ],
)
def test_checkpointing_never_advances_a_state_twice(name, use_reentrant, how):
    layer, x, later = make(name), tokens(1 if how == "token" else 5), tokens()
    state, twin = layer.new_state(2), layer.new_state(2)
    call = compiled(layer, fullgraph=True) if how == "compiled" else layer

    def function(x):
        with torch.set_grad_enabled(torch.is_grad_enabled() and how != "without gradients"):
            out = call(x, state)
        return x.sum() * out.sum()

    loss = checkpoint(function, x.requires_grad_(), use_reentrant=use_reentrant)
    with pytest.raises(RuntimeError, match="cannot be recomputed"):
        loss.backward()
    layer(x, twin)
    torch.testing.assert_close(layer(later, state), layer(later, twin))


@every_layer_with_a_state
@both_checkpoints
def test_checkpointing_with_a_state_of_its_own(name, use_reentrant):
    layer, x = make(name), tokens()
    before = layer.new_state(2)
    layer(tokens(), before)

    def function(x):
        state = copy.deepcopy(before)
        return torch.cat([layer(part, state) for part in x.split(4, 1)], 1)

    recomputed = functools.partial(checkpoint, function, use_reentrant=use_reentrant)
    if name == "compressor":  # its op cannot tell whose cache it writes
        with pytest.raises(RuntimeError, match="cannot be recomputed"):
            outcome(layer, x, recomputed)
    else:
        assert_identical(outcome(layer, x, recomputed), outcome(layer, x, function))


@every_layer
def test_saved_tensors_may_be_moved(name):
    layer, x = make(name), tokens()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        moved = outcome(layer, x)
    assert_identical(moved, outcome(layer, x))


# ---- Dtypes ----


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", ["to", "type", "assign"])
def test_a_cast_narrows_only_what_the_dtype_argument_does(name, dtype, way):
    layer, built = make(name), SAMPLES[name](dtype=dtype)
    outcome(layer, tokens())  # so that there are gradients to cast
    if way == "assign":
        state = layer.state_dict()
        state = {k: v.to(dtype) if v.is_floating_point() else v for k, v in state.items()}
        built.load_state_dict(state)
        layer.load_state_dict(state, assign=True)
    else:
        built.load_state_dict(layer.state_dict())
        getattr(torch.nn.Sequential(layer), way)(dtype)
        assert all(p.grad.dtype == p.dtype for p in layer.parameters())
    assert_same_layer(layer, built, dtype)
    assert_same_layer(layer.float(), built.float())


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(name, dtype):
    layer, x = make(name), tokens()
    want = outcome(layer, x)
    got = outcome(layer, x, torch.autocast("cpu", dtype)(lambda x: layer(x)))
    for key, value in want.items():
        assert got[key].dtype == (dtype if key == "out" else torch.float32)
        assert (got[key] - value).norm() < 16 * torch.finfo(dtype).eps * value.norm(), key


@every_layer
def test_the_default_dtype_and_device_do_not_reach_a_call(name):
    layer, x = make(name), tokens()
    want = layer(x)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            got = layer(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(got, want)


# ---- Making, storing and copying ----


@every_layer
@pytest.mark.parametrize("way", ["to_empty", "assign", "swap"])
def test_a_layer_on_the_meta_device_loads(name, way):
    layer = make(name)
    with torch.device("meta"):
        empty = SAMPLES[name]()
    if way == "to_empty":
        empty.to_empty(device="cpu")
    torch.__future__.set_swap_module_params_on_conversion(way == "swap")
    try:
        empty.load_state_dict(copy.deepcopy(layer.state_dict()), assign=way != "to_empty")
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_same_layer(empty, layer)


@pytest.mark.parametrize("name", [name for name in SAMPLES if not name.endswith("_linear")])
def test_reset_parameters_leaves_nothing_uninitialized(name):
    layer = SAMPLES[name](device="meta").to_empty(device="cpu")
    for value in layer.state_dict().values():
        value.fill_(torch.nan)
    for module in layer.modules():
        getattr(module, "reset_parameters", bool)()
    assert all(value.isfinite().all() for value in layer.state_dict().values())


@every_layer
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "stored",
    [saved_and_loaded, lambda state: safetensors.torch.load(safetensors.torch.save(state))],
    ids=["torch.save", "safetensors"],
)
def test_a_state_dict_is_the_whole_layer(name, assign, stored):
    layer, other = torch.nn.Sequential(make(name)), torch.nn.Sequential(make(name))
    outcome(other, tokens())  # whatever a call may have cached is outdated by the load
    other.load_state_dict(stored(layer.state_dict()), assign=assign)
    assert_same_layer(other, layer)


@every_layer
@pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        functools.partial(saved_and_loaded, weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_equal_and_separate(name, copied):
    layer, x = make(name), tokens()
    want = outcome(layer, x)
    twin = copied(layer)
    assert_same_layer(twin, layer)
    twin.load_state_dict(make(name).state_dict())
    assert_identical(outcome(layer, x), want)


@every_layer
def test_a_layer_is_shared_with_another_process(name):
    layer = make(name)
    assert_same_layer(pickle.loads(ForkingPickler.dumps(layer.share_memory())), layer)


@every_layer_with_a_state
@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda state: pickle.loads(pickle.dumps(state))]
)
def test_a_copy_of_a_state_goes_its_own_way(name, copied):
    layer, x = make(name), tokens(8)
    state = layer.new_state(2)
    first = layer(x[:, :3], state)
    twin = copied(state)
    with torch.no_grad():
        for token in tokens(4).split(1, 1):
            layer(token, state)
    torch.testing.assert_close(torch.cat([first, layer(x[:, 3:], twin)], 1), layer(x))


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "group_linear"])
def test_weights_that_are_written_in_place_count(name):
    layer, other = make(name), make(name)
    layer(tokens())
    for key, value in other.state_dict().items():
        tensor = functools.reduce(getattr, key.split("."), layer)
        if value.dtype == torch.int8:  # which the layer holds packed
            with pytest.raises(RuntimeError, match="read-only"):
                tensor.copy_(value)
            setattr(layer, key, value)
        else:
            with torch.no_grad():
                tensor.copy_(value)
    assert_same_layer(layer, other)


@every_layer
@pytest.mark.parametrize("way", ["prune", "parametrize"])
def test_computed_parameters_are_up_to_date(name, way):
    layer, other, x = make(name), make(name), tokens()
    layer.load_state_dict(other.state_dict())
    for path, parameter in list(layer.named_parameters()):
        owner, _, key = path.rpartition(".")
        if way == "prune":
            prune.identity(layer.get_submodule(owner), key)
        else:
            parametrize.register_parametrization(
                layer.get_submodule(owner), key, torch.nn.Identity()
            )
        for each in (parameter, other.get_parameter(path)):
            each.detach().mul_(1.5)
    assert_identical(layer(x), other(x))


class Adapted(torch.nn.Module):
    """Shows the attributes of the module that it wraps, as a LoRA layer shows its `weight`."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def __getattr__(self, name):
        return self._modules[name] if name == "base" else getattr(self.base, name)

    def forward(self, x):
        return 2 * self.base(x)


@every_layer
def test_an_adapter_counts_or_is_refused(name):
    layer, x = make(name), tokens()
    plain = layer(x)
    for key, child in list(layer.named_children()):
        if isinstance(child, (torch.nn.Linear, torch.nn.Conv1d)):
            setattr(layer, key, Adapted(child))
            if key in ("conv1d", "dt_proj", "wkv", "wgate"):
                with pytest.raises(TypeError, match=f"only the weights of `{key}`"):
                    layer(x)
            else:
                assert not torch.allclose(layer(x), plain)
            setattr(layer, key, child)


@every_layer
def test_functional_call(name):
    layer, other, x = make(name), make(name), tokens()
    tensors = dict(other.named_parameters()) | dict(other.named_buffers())
    call = functools.partial(torch.func.functional_call, layer, tensors)
    assert_identical(outcome(other, x, call), outcome(other, x))


# ---- Modes of autograd ----


@every_layer
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_follows_inference(name, mode):
    layer, x = make(name), tokens()
    want = outcome(copy.deepcopy(layer), x)
    with mode():
        assert_identical(layer.eval()(x), want["out"])
    assert_identical(outcome(layer.train(), x), want)


@every_layer
def test_calls_before_one_backward_pass_do_not_mix(name):
    layer, x = make(name), tokens()
    want = outcome(layer, x)
    assert_identical(outcome(layer, x, lambda x: (layer(x), layer(tokens(3)))[0]), want)
    frozen = outcome(layer.requires_grad_(False), x)
    assert_identical(frozen, {key: want[key] for key in ("out", "x")})


@every_layer
def test_a_weight_that_changes_before_the_backward_pass_is_noticed(name):
    layer, x = make(name), tokens().requires_grad_()
    loss = layer(x).sum()
    layer.load_state_dict(make(name).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_layer
def test_derivatives_that_do_not_exist_raise(name):
    layer, x = make(name), tokens()
    with pytest.raises(NotImplementedError, match=r"torch\.func\.grad"):
        torch.func.grad(lambda x: layer(x).sum())(x)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.functional.hvp(lambda x: layer(x).square().sum(), x, x)


# ---- Compilers ----


@every_layer
def test_compile(name):
    layer = make(name)
    call = compiled(layer, fullgraph=True)
    for _ in range(2):
        x = tokens()
        torch.testing.assert_close(outcome(layer, x, call), outcome(layer, x))
        layer.load_state_dict(make(name).state_dict())


@every_layer
def test_compiled_checkpointing(name):
    layer, x = make(name), tokens()
    function = (lambda x: layer(x, return_statistics=True).output) if name == "moe" else layer
    call = compiled(lambda x: checkpoint(function, x, use_reentrant=False), fullgraph=True)
    torch.testing.assert_close(outcome(layer, x, call), outcome(layer, x))


@every_layer
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@torch.no_grad()
def test_vmap(name):
    layer, xs = make(name), torch.stack([tokens(), tokens()])
    if name == "compressor":  # PyTorch batches no op that can write a cache
        with pytest.raises(RuntimeError, match="Batching rule not implemented"):
            torch.vmap(layer)(xs)
    else:
        torch.testing.assert_close(torch.vmap(layer)(xs), torch.stack([layer(x) for x in xs]))


@every_layer
def test_export(name):
    layer, x = make(name), tokens()
    assert_identical(torch.export.export(layer, (tokens(),)).module()(x), layer(x))


# ---- Several processes ----


def every_layer_on_ranks(rank, ranks, folder):
    for name in SAMPLES:
        torch.manual_seed(0)
        first, batches = make(name), [tokens() for _ in range(ranks)]
        layer = make(name) if rank else copy.deepcopy(first)
        wrapped = DistributedDataParallel(layer)
        for _ in range(2):  # DDP rebuilds its buckets after the first step
            got = outcome(layer, batches[rank], wrapped)
        wants = [outcome(first, x) for x in batches]
        means = {key: sum(want[key] for want in wants) / ranks for key in got.keys() - {"out", "x"}}
        torch.testing.assert_close(got, wants[rank] | means)

        other = make(name)
        dcp.save({"layer": layer}, checkpoint_id=f"{folder}/{name}")
        dcp.load({"layer": other}, checkpoint_id=f"{folder}/{name}")
        assert_same_layer(other, first)
    dist.barrier()


def test_ddp_and_distributed_checkpoints(tmp_path):
    on_ranks(functools.partial(every_layer_on_ranks, folder=tmp_path), 2, tmp_path)
