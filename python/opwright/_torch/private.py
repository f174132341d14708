"""Every private name of PyTorch that the package uses, grouped by the feature that needs it.

A missing name disables its feature, which then raises when it is used. A feature that only saves
time warns instead. torch.compile recognises PyTorch's functions by identity, so they are exported
without wrappers.
"""

from __future__ import annotations

import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad
from torch.nn import Module

from opwright._features import Feature

# ---- The dispatcher ----

_DISPATCHER = Feature("autograd and the other calls through the dispatcher")
below_autograd = _DISPATCHER.needs("torch._C:_AutoDispatchBelowAutograd")
excluding_dispatch_keys = Feature("autocast").needs("torch._C:_ExcludeDispatchKeyGuard")
check_at_run_time = Feature("the tracing of data-dependent sizes").needs("torch:_check")
current_raw_stream = Feature("CUDA tensors").needs("torch._C:_cuda_getCurrentRawStream")

# Activation checkpointing runs a call twice. Whatever changes state must be able to tell.
RECOMPUTATION = Feature("in-place updates of caches and states, and nn.MoE")
current_graph_task_id = RECOMPUTATION.needs("torch._C:_current_graph_task_id")

_MOE_LOSSES = Feature("nn.MoE under no_grad and activation checkpointing")
is_forward_ad_enabled = _MOE_LOSSES.needs("torch._C:_is_fwd_grad_enabled")
after_backward = _MOE_LOSSES.needs("torch.autograd:Variable._execution_engine.queue_callback")

_DIRECT_CALLS = Feature("the shortcut around the dispatcher, which makes small calls faster")
_is_autocasting = _DIRECT_CALLS.needs("torch._C:_is_any_autocast_enabled")
_dispatch_mode_count = _DIRECT_CALLS.needs("torch._C:_len_torch_dispatch_stack")
_is_jit_tracing = _DIRECT_CALLS.needs("torch._C:_is_tracing")
_is_in_functorch = _DIRECT_CALLS.needs("torch._C:_are_functorch_transforms_active")
_DIRECT_CALLS.needs("torch.autograd.forward_ad:_current_level")


def direct_call_hooks() -> dict[str, object]:
    """What the extension asks before it runs a kernel without going through the dispatcher."""
    queries = {
        "is_autocasting": _is_autocasting,
        "dispatch_mode_count": _dispatch_mode_count,
        "is_jit_tracing": _is_jit_tracing,
        "is_in_functorch": _is_in_functorch,
    }
    if not _DIRECT_CALLS.reason:
        return {**queries, "forward_ad": vars(forward_ad)}
    warnings.warn(_DIRECT_CALLS.reason, stacklevel=1)
    return {**dict.fromkeys(queries, bool), "forward_ad": {"_current_level": 0}}  # always active


def is_in_functorch(if_unknown: bool) -> bool:
    return if_unknown if _DIRECT_CALLS.reason else bool(_is_in_functorch())


def is_in_forward_ad() -> bool:
    return not _DIRECT_CALLS.reason and forward_ad._current_level >= 0


def may_have_tangents() -> bool:
    return bool(_DIRECT_CALLS.reason) or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether a compiler, a tracer, a dispatch mode or a transform may be watching the ops."""
    return bool(
        torch.compiler.is_compiling()
        or may_have_tangents()
        or _dispatch_mode_count()
        or _is_jit_tracing()
        or _is_in_functorch()
    )


# ---- Modules ----

# Our layers override these methods. If PyTorch stopped calling them, casts and state dicts would
# silently corrupt weights.
MODULES = Feature(
    "the layers of opwright.nn and opwright.hf",
    "torch.nn:Module._apply",
    "torch.nn:Module._load_from_state_dict",
    "torch.nn:Module._save_to_state_dict",
)
_HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks"
_STATE_TABLES = "_parameters", "_buffers", "_non_persistent_buffers_set"
_OTHER_TABLES = "_modules", "_load_state_dict_pre_hooks", "_backward_pre_hooks", "_backward_hooks"
for _table in (*_STATE_TABLES, *_HOOK_TABLES, *_OTHER_TABLES):
    if not hasattr(Module(), _table):
        MODULES.disable(f"torch.nn:Module.{_table}")


def parameters_of(module: Module) -> dict[str, Any]:
    """The module's own table, not a copy. So are the next five."""
    return module._parameters


def buffers_of(module: Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: Module) -> dict[str, Any]:
    return module._modules


def forward_pre_hooks_of(module: Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def forward_hooks_of(module: Module) -> dict[int, Any]:
    return module._forward_hooks


def load_hooks_of(module: Module) -> dict[int, Any]:
    return module._load_state_dict_pre_hooks


def omit_from_state_dict(module: Module, buffers: Iterable[str]) -> None:
    module._non_persistent_buffers_set.update(buffers)


def as_attributes(**tables: dict[Any, Any]) -> dict[str, Any]:
    """Entries of a module's `__dict__` that replace the given tables, such as `parameters`."""
    return {f"_{name}": table for name, table in tables.items()}


def has_forward_hooks(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


@contextmanager
def without_forward_hooks(model: Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            for table in _HOOK_TABLES:
                stack.callback(setattr, module, table, getattr(module, table))
                setattr(module, table, OrderedDict())
        yield


@contextmanager
def without_global_forward_hooks() -> Iterator[None]:
    """If PyTorch renames their tables, the hooks merely see a few more calls."""
    with ExitStack() as stack:
        for name in _HOOK_TABLES:
            table = getattr(torch.nn.modules.module, f"_global{name}", {})
            stack.callback(table.update, table.copy())
            table.clear()
        yield


# ---- Int8 weights, which are a tensor subclass that watches writes ----

_QUANTIZED = Feature("quantized layers", "torch:Tensor._version")
without_torch_function = _QUANTIZED.needs("torch._C:DisableTorchFunctionSubclass")
is_alias_of = _QUANTIZED.needs("torch._C:_is_alias_of")
tree_leaves = _QUANTIZED.needs("torch.utils._pytree:tree_leaves")
tree_map = _QUANTIZED.needs("torch.utils._pytree:tree_map")

# The public decorator does the same, but imports the compiler at once, which takes seconds.
_LAZY_DISABLE = Feature("the lazy import of the compiler")
_disable_lazily = _LAZY_DISABLE.needs("torch._compile:_disable_dynamo")


def check_quantized_layers() -> None:
    MODULES.check()
    _QUANTIZED.check()


def not_compiled(function: Callable[..., Any]) -> Any:
    return (torch.compiler.disable if _LAZY_DISABLE.reason else _disable_lazily)(function)


def version_of(tensor: torch.Tensor) -> int:
    """Every write advances it. A tensor of inference mode has none, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


# ---- opwright.hf ----

CALIBRATION = Feature("calibration")
_mode = CALIBRATION.needs("torch.utils._python_dispatch:TorchDispatchMode")
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = object if CALIBRATION.reason else _mode
# If these were renamed, calibration would see unknown ops and leave their operands alone.
TO_COPY_OP, UNSAFE_VIEW_OP = "aten::_to_copy", "aten::_unsafe_view"

DEFERRING = Feature("`opwright quantize`")
make_wrapper_subclass = DEFERRING.needs("torch:Tensor._make_wrapper_subclass")


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The operands to which an op of the dispatcher writes."""
    formal = op._schema.arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    return [given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]


def place_in_checkpoint(tensor: torch.Tensor) -> int:
    """For a tensor that `torch.load` has put on the meta device, its first byte in the file."""
    start: int | None = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    if start is None:
        raise ValueError(f"PyTorch {torch.__version__} does not tell where its tensors lie")
    return start + int(tensor.storage_offset()) * tensor.element_size()


def own_state_of(module: Module, prefix: str) -> dict[str, Any]:
    """Its entries of a state dict, without those of its children."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, prefix, False)
    return state


_SHARING = Feature("the reuse of a cache's memory", "torch:UntypedStorage._cdata")
_storage_use_count = _SHARING.needs("torch._C:_storage_Use_Count")


def may_share_memory(tensor: torch.Tensor) -> bool:
    """Whether its storage has an owner besides the tensor and the storage's Python object."""
    return bool(_SHARING.reason) or _storage_use_count(tensor.untyped_storage()._cdata) > 2


PROGRAMS = Feature(
    "programs in models",
    "torch._C:DisableTorchFunctionSubclass",
    "torch.nn.modules.module:_global_forward_hooks",
    "torch.nn.modules.module:_global_forward_pre_hooks",
)
_function_modes = PROGRAMS.needs("torch.overrides:_get_current_function_mode_stack")
_DefaultDevice = PROGRAMS.needs("torch.utils._device:DeviceContext")
_has_function_modes = PROGRAMS.needs("torch._C:_is_torch_function_mode_enabled")
CHILDREN_AND_HOOKS = "_modules", *_HOOK_TABLES
TENSOR_TABLES = "_parameters", "_buffers"


def has_global_forward_hooks() -> bool:
    home = torch.nn.modules.module
    return bool(home._global_forward_hooks or home._global_forward_pre_hooks)


def has_function_modes() -> bool:
    """Apart from the one that sets a default device."""
    return _has_function_modes() and any(type(m) is not _DefaultDevice for m in _function_modes())


_AMX = Feature("the detection of AMX, on which PyTorch is faster for large products")
_AMX_TESTS = {
    torch.bfloat16: _AMX.needs("torch.cpu:_is_amx_tile_supported"),
    torch.float16: _AMX.needs("torch.cpu:_is_amx_fp16_supported"),
}


def amx_dtypes() -> set[torch.dtype]:
    if _AMX.reason:
        warnings.warn(_AMX.reason, stacklevel=1)
        return set()
    return {dtype for dtype, is_supported in _AMX_TESTS.items() if is_supported()}


# ---- Expert parallelism ----

_SHARDED_MOE = Feature("nn.MoE with a `group`")
active_ddp = _SHARDED_MOE.needs("torch.nn.parallel:DistributedDataParallel._get_active_ddp_module")


def uses_python_reducer(ddp: Any) -> bool:
    if not hasattr(ddp, "_use_python_reducer"):
        _SHARDED_MOE.disable("torch.nn.parallel:DistributedDataParallel._use_python_reducer")
    _SHARDED_MOE.check()
    return bool(ddp._use_python_reducer)


def is_managed_by_fsdp(module: Module) -> bool:
    """FSDP marks its modules. A missing mark means nothing unless FSDP still sets it."""
    if "torch.distributed.fsdp" in sys.modules:
        _SHARDED_MOE.needs_in_code("torch.distributed.fsdp:fully_shard", "_is_fsdp_managed_module")
    _SHARDED_MOE.check()
    return getattr(module, "_is_fsdp_managed_module", False)
