"""Seeded, valid calls, and calls as dumps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.random import Generator

from opwright import _host, _native
from opwright._schema import Op
from opwright.testing import _attrs, _golden, _names
from opwright.testing._arrays import Array, cast, check_memory, spec_of
from opwright.testing._call import Call, golden_bytes, plan, refusals
from opwright.testing._golden import Progress, Results
from opwright.testing._sizes import Sizes

# ---- Indices that must agree with other inputs, or that should make the op do something ----


def _quotas(call: Call, random: Generator) -> Results:
    """Around the mean demand, so that some experts drop routes and some do not."""
    ids, quotas = call.inputs["gate_idx"], call.inputs["expert_count"]
    return {
        "gate_idx": random.integers(-1, quotas.size, ids.shape),
        "expert_count": random.integers(0, 2 * ids.size // quotas.size + 2, quotas.shape),
    }


def _counts(call: Call, random: Generator) -> Results:
    experts = call.inputs["cum_count"].size
    ids = random.integers(-1, experts, call.inputs["x"].shape)
    return {"x": ids, "cum_count": np.bincount(ids[ids >= 0], minlength=experts).cumsum()}


def _offsets(call: Call, random: Generator) -> Results:
    rows, edges = len(call.inputs["x"]), call.inputs["offsets"].size
    inner = np.sort(random.integers(0, rows + 1, max(edges - 2, 0)))
    return {"offsets": np.array([0, *inner, rows][:edges])}


def _routes(call: Call, random: Generator) -> Results:
    """As a gate gives them: no expert twice for a token."""
    tokens, k = call.inputs["top_k_index"].shape
    experts = call.attrs.get("num_experts") or len(call.inputs["down_proj"])
    if not 0 < k <= experts:
        return {}
    steps = random.integers(1, experts // k + 1, (tokens, k)).cumsum(1)
    ids = (random.integers(0, experts, (tokens, 1)) + steps) % experts
    return {"top_k_index": random.permuted(ids, axis=1)}


def _rows(call: Call, random: Generator) -> Results:
    """As `moe_permute` gives them: no row twice."""
    routes, rows = call.inputs["row_of_route"], len(call.inputs["rows"])
    drawn = random.permutation(max(routes.size, rows))[: routes.size].reshape(routes.shape)
    return {"row_of_route": np.where(drawn < rows, drawn, -1)}


def _state_rows(call: Call, random: Generator) -> Results:
    if (indices := call.inputs.get("state_batch_indices")) is None:
        return {}
    rows = len(call.inputs.get("ssm_state", call.inputs.get("state", indices)))
    drawn = random.permutation(max(indices.size, rows))[: indices.size]
    return {"state_batch_indices": np.where(drawn < rows, drawn, -1)}


def _positions(call: Call, random: Generator) -> Results:
    """Anywhere in the cache. Every other sequence starts with the last token of a window."""
    inputs, ratio = call.inputs, call.attrs["cmp_ratio"]
    if not {"start_pos", "state_cache"} <= inputs.keys():
        return {}
    room = inputs["state_block_table"].shape[-1] * inputs["state_cache"].shape[1]
    most = max(room - inputs["x"].shape[-2], 0) if call.attrs["cache_mode"] == 1 else 4096
    starts = random.integers(0, most + 1, inputs["start_pos"].shape)
    starts[::2] = np.minimum(starts[::2] // ratio * ratio + ratio - 1, most)
    return {"start_pos": starts}


_INDICES: dict[str, Callable[[Call, Generator], Results]] = {
    "compressor": _positions,
    "prune_gate_by_capacity": _quotas,
    "assign_pos": _counts,
    "grouped_matmul": _offsets,
    "moe_unpermute": _rows,
    **dict.fromkeys(("selective_state_update", "mamba3_step"), _state_rows),
    **dict.fromkeys(
        ("moe_drop_routes", "moe_permute", "moe_experts", "quant_moe_experts"), _routes
    ),
}


def _suggest_slopes(sizes: Sizes) -> None:
    dims, attrs = sizes.dims("dims"), sizes.all_attrs()
    channels = dims[1:2] if attrs["data_format"].startswith("NC") else dims[-1:]
    sizes.suggest("alpha", {"channel": channels, "element": [1, *dims[1:]]}.get(attrs["mode"], [1]))


def _suggest_block_scales(sizes: Sizes) -> None:
    if (size := sizes.all_attrs()["block_size"] or 0) > 0:
        m, k = (math.prod(sizes.dims(name)) for name in "mk")
        sizes.suggest("a_block_scale", [m, math.ceil(k / size)])


# ---- Cases ----


def _draw_inputs(sizes: Sizes, seed: int) -> dict[str, Array]:
    with refusals():
        drawn = _native.draw(sizes.line(), seed)
        inputs = {}
        for param, parts in zip(sizes.op.inputs, drawn, strict=True):
            if parts:
                memory, name, shape, strides, offset = parts
                dtype = _host.numpy_dtype(name)
                steps = [stride * dtype.itemsize for stride in strides]
                inputs[param.name] = (
                    np.ndarray(shape, dtype, memory, offset, steps)
                    if math.prod(shape)
                    else np.empty(shape, dtype)
                )
    return inputs


def _draw_douts(call: Call, backward: Op, random: Generator) -> Results:
    returned, douts = call.usual_results(), {}
    for param in (param for param in backward.inputs if param.gradient_of in returned):
        dtype, shape = call.specs[str(param.gradient_of)]
        douts[param.name] = cast(np.asarray(2 * random.random(shape, np.float32) - 1), dtype)
    return douts


def _call_of(op: Op, attrs: _attrs.Attrs, inputs: dict[str, Array]) -> Call:
    call = plan(op, attrs, {name: spec_of(array) for name, array in inputs.items()})
    check_memory(golden_bytes(call))
    call.inputs = inputs
    return call


def draw(
    op: Op,
    words: Iterable[str],
    *,
    dtypes: dict[str, str],
    seed: int,
    forward_only: bool,
    progress: Progress | None,
) -> Call:
    """A gradient op gets what its forward op saves, rounded as that op would."""
    if op.is_gradient and forward_only:
        raise ValueError(f"{op.name} has no forward pass; name {_attrs.forward_of(op).name}")
    forward, random = _attrs.forward_of(op), np.random.default_rng(seed)
    sizes = Sizes(forward, words, dtypes)
    if forward.name == "prelu":
        _suggest_slopes(sizes)
    if forward.name == "quant_matmul":
        _suggest_block_scales(sizes)
    if sizes.attrs.get("gate_layout") == "none":
        sizes.suggest_size("N", "I")
    call = _call_of(forward, sizes.all_attrs(), _draw_inputs(sizes, seed))
    sizes.check({name: spec_of(array) for name, array in call.inputs.items()} | call.specs)
    indices = _INDICES[forward.name](call, random) if forward.name in _INDICES else {}
    for name, drawn in indices.items():
        if not sizes.has_values(name):
            call.inputs[name] = drawn.astype(call.inputs[name].dtype)
    if forward_only or not forward.backward:
        return call
    backward = _names.stages(forward)[1]
    call = _call_of(forward, call.attrs, call.inputs | _draw_douts(call, backward, random))
    if op is forward:
        return call
    saved = [param.name for param in op.inputs if param.name in call.specs]
    computed = _golden.compute(call, saved, progress=progress) if saved else {}
    values = {name: cast(computed[name], call.specs[name].dtype) for name in saved} | call.inputs
    inputs = {param.name: values[param.name] for param in op.inputs if param.name in values}
    return _call_of(op, _attrs.completed(op, call.attrs), inputs)


def as_dump(
    call: Call, *, kernels: bool, progress: Progress | None
) -> tuple[dict[str, str], Results]:
    """The metadata, and the inputs with their results."""
    wanted = call.usual_results()
    results = _golden.compute(call, wanted, kernels=kernels, progress=progress)
    maker = f"kernels on {_native.machine()[1]}" if kernels else "float64 reference"
    metadata = {
        "op": call.op.name,
        "attrs": _attrs.to_json(call.op, call.attrs),
        "source": f"Opwright {_native.version}, {maker}",
    }
    inputs = {_names.label(call.op, n, is_result=False): array for n, array in call.inputs.items()}
    return metadata, inputs | {call.label(name): results[name] for name in wanted}
