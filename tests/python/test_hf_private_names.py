"""Private names of PyTorch and transformers stay in one module each, and may go missing."""

import ast
import json
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.fsdp

import opwright
from hf_models import logits, tiny
from opwright import hf
from opwright._features import Feature, MissingNameError
from opwright._torch import private
from support import assert_identical, run

PACKAGE = Path(opwright.__file__).parent
HOMES = PACKAGE / "_torch/private.py", PACKAGE / "hf/_private.py"

QUANTIZING = {"quantize", "head", "calibration", "save", "load", "command"}
LAYERS = {"moe", "int8", "mixers", "experts", *QUANTIZING}
MODEL = "transformers.modeling_utils:PreTrainedModel"
LOADING = "transformers.core_model_loading"

# What fails without each name. The features are those of hf_missing_names.py.
DISABLED = {
    "torch._C:_AutoDispatchBelowAutograd": {
        "autograd",
        "autocast",
        "cache",
        "moe",
        "calibration",
        "command",
    },
    "torch._C:_ExcludeDispatchKeyGuard": {"autocast"},
    "torch._C:_current_graph_task_id": {"cache", "moe", "mixers"},
    "torch._C:_is_fwd_grad_enabled": {"moe"},
    "torch.autograd:Variable._execution_engine": {"moe"},
    "torch._C:_is_any_autocast_enabled": {"warning"},
    "torch._C:_len_torch_dispatch_stack": {"warning"},
    "torch._C:_is_tracing": {"warning"},
    "torch._C:_are_functorch_transforms_active": {"warning"},
    "torch.autograd.forward_ad:_current_level": {"warning"},
    "torch.nn:Module._apply": LAYERS,
    "torch.nn:Module._load_from_state_dict": LAYERS,
    "torch.nn:Module._forward_hooks": LAYERS,
    "torch._C:DisableTorchFunctionSubclass": {"int8", *QUANTIZING},
    "torch._C:_is_alias_of": {"int8", *QUANTIZING},
    "torch.utils._pytree:tree_map": {"int8", *QUANTIZING},
    "torch._compile:_disable_dynamo": set(),
    "torch.utils._python_dispatch:TorchDispatchMode": {"calibration"},
    "torch.cpu:_is_amx_tile_supported": {"warning"},
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module": {"sharded"},
    f"{MODEL}._keep_in_fp32_modules_strict": QUANTIZING,
    f"{MODEL}._get_resized_embeddings": {"head"},
    f"{MODEL}._hf_peft_config_loaded": {"save", "command"},
    f"{MODEL}.save_pretrained's revert_weight_conversion": {"save", "command"},
    f"{LOADING}:revert_weight_conversion": {"save", "command"},
    f"{LOADING}:WeightConverter": {"save", "load", "command"},
    "transformers.utils.hub:cached_files's _raise_exceptions_for_missing_entries": {
        "load",
        "command",
    },
    "transformers.modeling_utils:load_state_dict": {"command"},
    "transformers.quantizers.base:SequentialLlama4TextExperts": set(),
}


@pytest.fixture(scope="module")
def outcomes(request):
    """For the names whose tests were selected."""
    tests = (test for test in request.session.items if "outcomes" in test.fixturenames)
    names = [test.callspec.params["name"] for test in tests]
    script = Path(__file__).with_name("hf_missing_names.py")
    return json.loads(run(sys.executable, script, *names).stdout.splitlines()[-1])


@pytest.mark.parametrize("name", DISABLED)
def test_a_missing_name_disables_its_features_and_no_others(name, outcomes):
    assert outcomes[name].keys() == DISABLED[name], outcomes[name]
    assert all(name.replace(":", ".") in reason for reason in outcomes[name].values())


def test_nothing_is_missing_in_the_installed_versions():
    values = *vars(private).values(), *vars(hf._private).values()
    assert not [value.reason for value in values if isinstance(value, Feature) and value.reason]


def test_experts_without_their_gate_function_are_left_alone(monkeypatch, module_path):
    model = tiny("mixtral", experts_implementation="eager")
    experts = model.model.layers[0].mlp.experts
    hf.accelerate(model)
    for layer in model.model.layers:
        hf.restore(layer.mlp.experts)
    want = logits(model)
    monkeypatch.delattr(type(experts), "_apply_gate")
    assert (
        "lacks transformers.models.mixtral"
        in hf.accelerate(model).left["model.layers.0.mlp.experts"]
    )
    assert_identical(logits(model), want)


def test_a_sharded_moe_is_refused_if_fsdp_and_ddp_cannot_be_asked(monkeypatch):
    monkeypatch.setattr(private._SHARDED_MOE, "reason", None)
    with pytest.raises(MissingNameError, match="_use_python_reducer"):
        private.uses_python_reducer(object())
    private._SHARDED_MOE.reason = None
    monkeypatch.setattr(torch.distributed.fsdp, "fully_shard", lambda module: module)
    with pytest.raises(MissingNameError, match="_is_fsdp_managed_module"):
        private.is_managed_by_fsdp(torch.nn.Module())


def private_names(node):
    """Those that a node imports, or uses as an attribute or a keyword."""
    match node:
        case ast.Import(names=aliases):
            paths = [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases):
            paths = [f"{module}.{alias.name}" for alias in aliases]
        case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
            paths = [name]
        case _:
            paths = []
    parts = (part for path in paths if not path.startswith("opwright") for part in path.split("."))
    return {part for part in parts if re.fullmatch("_[A-Za-z].*", part)}


def own_names(node):
    match node:
        case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return {name}
        case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
            return {name}
    return set()


def test_no_other_module_uses_a_private_name_of_another_library():
    files = [path for part in ("_torch", "nn", "hf") for path in (PACKAGE / part).rglob("*.py")]
    files = {*files, PACKAGE / "distributed.py"}.difference(HOMES)
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    used, own = (set().union(*map(names, nodes)) for names in (private_names, own_names))
    assert used - own == {"_fields", "_no_gradient"}  # of NamedTuple, and our op
