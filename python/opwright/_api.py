"""The public functions that are no op."""

from __future__ import annotations

from typing import Any

from opwright import _host, _native, _ops, _schema


def set_num_threads(n: int) -> None:
    """Sets the thread count of all calls in this process. 0 unsets it.

    While it is unset, calls on torch tensors use torch's count, and others OpenMP's. Their
    defaults are lowered to the affinity mask and the CPU quota, unless OMP_NUM_THREADS is set.
    """
    _native.set_num_threads(n)


def get_num_threads() -> int:
    """The count given to `set_num_threads`, or else the default for NumPy arrays."""
    return _native.get_num_threads()


def isa() -> str:
    """The best ISA tier in use, under the cap of OPWRIGHT_MAX_ISA."""
    return _native.machine()[1]


def synchronize(device: Any = None) -> None:
    """Waits for torch's current stream on `device`, by default the current CUDA device.

    Raises ValueError if a call on that stream was refused for the values in its tensors. A call
    returns before the GPU has seen those. On the CPU there is nothing to wait for.
    """
    import torch

    place = torch.device("cuda" if device is None else device)
    if place.type == "cuda":
        index: int | None = place.index
        _native.synchronize(torch.cuda.current_device() if index is None else index)


def packed_size(k: int, n: int) -> int:
    """The length in bytes of what `pack` makes of [k, n] weights on this CPU."""
    ((_, ((size, *_),)),), *_ = _native.infer(_schema.find("pack").index, ("int8", (k, n)))
    return size


def unpack_groups(packed: Any) -> dict[str, Any]:
    """The arguments of `pack_groups` that give these bytes, with None for the absent ones.

    It reads the header, so `packed` must have data. A matrix without rows has no header, and comes
    back without columns too.
    """
    kind, group_size, in_features, scale_dtype, has_optional = _native.groups_layout(packed)
    layout: dict[str, Any] = {"kind": kind, "group_size": group_size, "in_features": in_features}
    tensors = _ops.unpack_group_tensors(
        packed, **layout, scale_dtype=scale_dtype, output_mask=(True, True, *has_optional)
    )
    names = "codes", "scale", "zero", "table", "channel_scale", "order"
    scale_kind = "e4m3" if scale_dtype == "uint8" else "float"
    return {**dict(zip(names, tensors, strict=True)), **layout, "scale_kind": scale_kind}


def call(op: str, /, **arguments: Any) -> Any:
    """Calls an op by name. The op and its arguments may go by their legacy names.

    For example `call("prelu", X=x, Alpha=alpha, mode="channel")`. An array under the name of a
    result receives that result, unless flags choose the op's results. As in aclnn, `gradEnabled`
    asks for what the gradient op needs too.
    """
    found = _schema.find(op)
    outputs = () if any(it.when for it in found.outputs) else found.outputs
    keywords = {
        name: "out" if found.results == [it] else it.name
        for it in found.inputs + found.attrs + outputs
        for name in found.spellings(it)
    }
    given: dict[str, Any] = {}
    for name, value in arguments.items():
        keyword = keywords.get(name, name)
        if keyword in given:
            raise TypeError(f"{found.name}: `{keyword}` is given twice")
        if name not in found.ignored_attrs:
            given[keyword] = value
    places = {
        it: given.pop(it.name) for it in outputs if it.name in given and found.results != [it]
    }
    wants_saved = arguments.get("gradEnabled") or any(
        it.intermediate and to is not None for it, to in places.items()
    )
    if wants_saved and len(found.results) < len(outputs):
        given["return_saved"] = True
    results = getattr(_ops, found.name)(**given)
    for it, target in places.items():
        results = _host.place(found.name, it.name, target, results, outputs.index(it))
    return results
