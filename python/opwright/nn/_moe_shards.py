"""A rank's share of the experts in state dicts: the module's, and those of its optimizers.

The parameters are plain tensors, of one name and shape on every rank, which a distributed
checkpoint would take for replicas. So a state dict holds them as DTensors, sharded along axis 0.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Joinable
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import register_optimizer_step_pre_hook

if TYPE_CHECKING:
    from opwright.nn._moe_weights import Experts

_shards: weakref.WeakSet[Experts] = weakref.WeakSet()
_hooked_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def share(experts: int, group: dist.ProcessGroup) -> range:
    if experts % group.size():
        raise ValueError(f"MoE: {experts} experts cannot be shared among {group.size()} ranks")
    size = experts // group.size()
    return range(group.rank() * size, (group.rank() + 1) * size)


def register(shard: Experts) -> None:
    _shards.add(shard)
    _install()


def owners() -> dict[torch.Tensor, Experts]:
    """The shard that each sharded parameter of this process belongs to."""
    return {parameter: shard for shard in _shards for parameter in shard.parameters()}


@functools.cache
def _install() -> None:
    import torch.distributed.tensor  # noqa: F401 - it lets `torch.load` read DTensors

    register_optimizer_step_pre_hook(_before_step)


def as_sharded(part: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """A DTensor over the memory of `part`. No rank waits for another."""
    from torch.distributed.tensor import DTensor, Shard

    # A mesh remembers the rank that made it, but PyTorch's caches swap meshes that compare equal.
    # The name keeps that of another rank's share apart from ours.
    mesh = DeviceMesh.from_group(group, "cpu", mesh_dim_names=(f"share_{group.rank()}",))
    return DTensor.from_local(part, mesh, [Shard(0)])


def own_part(stored: torch.Tensor, experts: Experts, key: str) -> torch.Tensor:
    """The rows of `stored` for the experts in `experts.held`.

    A plain tensor holds either all experts, or is taken to hold just these.
    """
    held, first = experts.held, 0
    if hasattr(experts.down_proj, "device_mesh"):
        return stored  # FSDP has sharded a whole layer in its own way
    if stored.shape[:1] != (experts.num_experts,):
        return stored
    if hasattr(stored, "device_mesh"):  # a DTensor, whose module is slow to import
        first, stored = _local_rows(stored, key)
    if not (first <= held.start and held.stop <= first + len(stored)):
        raise RuntimeError(
            f"MoE: `{key}` is another rank's share: it holds experts {first} to "
            f"{first + len(stored) - 1}, and this layer {held.start} to {held.stop - 1}; "
            "torch.distributed.checkpoint moves experts between ranks"
        )
    part = stored[held.start - first : held.stop - first]
    return stored if len(part) == len(stored) else part.clone()


def _local_rows(sharded: Any, key: str) -> tuple[int, torch.Tensor]:
    """The id of a DTensor's first local expert, on the rank that made it, and its local tensor."""
    mesh = sharded.device_mesh
    if mesh.ndim != 1 or not sharded.placements[0].is_shard(0):
        raise RuntimeError(f"MoE: `{key}` must be sharded by expert, got {sharded.placements}")
    return mesh.get_coordinate()[0] * -(-len(sharded) // mesh.size()), sharded.to_local()


# ---- Optimizers, whose moments have a row per expert too ----


def _moments(state: dict[str, Any], parameter: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in list(state.items()):
        if isinstance(value, torch.Tensor) and value.ndim == parameter.ndim:
            yield name, value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """PyTorch tells of no new optimizer, so each is first met at its first step."""
    if optimizer in _hooked_optimizers:
        return
    shards = owners()
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if isinstance(optimizer, Joinable) and not shards.keys().isdisjoint(parameters):
        raise RuntimeError(
            f"MoE: {type(optimizer).__name__} would copy one rank's experts to the others; "
            "give the experts of a layer with a `group` an optimizer of their own"
        )
    for parameter, shard in shards.items():
        for name, value in _moments(optimizer.state.get(parameter, {}), parameter):
            optimizer.state[parameter][name] = own_part(value, shard, name)
    optimizer.register_state_dict_post_hook(_after_state_dict)
    optimizer.register_load_state_dict_pre_hook(_before_load)
    _hooked_optimizers.add(optimizer)


def _converted(
    optimizer: torch.optim.Optimizer,
    state_dict: dict[str, Any],
    convert: Callable[[torch.Tensor, Any, str], torch.Tensor],
) -> dict[str, Any]:
    """`state_dict` with `convert(moment, shard, name)` for each moment of a shard."""
    shards, states = owners(), dict(state_dict["state"])
    for ours, stored in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
        for parameter, key in zip(ours["params"], stored["params"], strict=False):
            if parameter in shards and key in states:
                moments = _moments(states[key], parameter)
                new = {name: convert(value, shards[parameter], name) for name, value in moments}
                states[key] = states[key] | new
    return state_dict | {"state": states}


def _after_state_dict(
    optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]
) -> dict[str, Any]:
    return _converted(optimizer, state_dict, lambda part, shard, _: as_sharded(part, shard.group))


def _before_load(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    return _converted(optimizer, state_dict, own_part)
