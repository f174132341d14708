"""The rules of the Mamba scans, their steps and the convolutions."""

import functools
import math
from typing import Any

import numpy as np
from numpy.random import Generator

from opwright._schema import find
from opwright.testing import _sensitivity
from opwright.testing._arrays import FLOATS, Array, cast
from opwright.testing._families import Rules
from opwright.testing._golden import Arguments, Results
from opwright.testing._sizes import Sizes
from opwright.testing._tolerance import FLOAT32_ROUNDING, Expectations, error_bound, mark_padding

_LONGEST_CHUNK = 256  # that ports use
# What a device may round to 16 bits on its way into a product. Decays and angles stay float32.
_OPERANDS = (
    *("x", "u", "B", "C", "z", "Q", "K", "V", "Z", "Q_bias", "K_bias", "q", "k"),
    *("state", "initial_state", "initial_states", "ssm_state", "k_state", "v_state"),
    *("out_grad", "last_state_grad", "final_states_grad", "final_ssm_state_grad"),
    *("MIMO_V", "MIMO_Out"),  # for the values and gradients of each rank, which are rounded apart
)
_ANGLES = "final_angle_state", "angle_state", "theta"


def _wide(array: Array) -> Array:
    return cast(array, "float32")


def _step_names(args: Arguments) -> tuple[str, str, bool]:
    """The names of the raw step sizes and of their bias, and whether softplus follows."""
    name = "delta" if "delta" in args else "dt"
    return name, f"{name}_bias", args[f"{name}_softplus"]


def _biased_steps(args: Arguments) -> Array:
    name, bias, _ = _step_names(args)
    if bias not in args:
        return _wide(args[name])
    biased: Array = _wide(args[name]) + _wide(args[bias][:, None] if "u" in args else args[bias])
    return biased


def _fit_groups(sizes: Sizes) -> None:
    """Any number of heads or channels is valid without a `G`."""
    given = sizes.literals()
    (heads,), (groups,) = given.get("H", given.get("dim", [0])), given.get("G", [0])
    if groups and heads % groups:
        sizes.default_size("G", str(math.gcd(heads, 2)))


def _fit_mamba3(sizes: Sizes) -> None:
    """With a small eps the norm of one element is its sign, whose gradient no rounding spares."""
    _fit_groups(sizes)
    if sizes.attrs.get("fuse_pregate_headwise_rms_norm") and sizes.literals().get("P") == [1]:
        sizes.attrs.setdefault("outproj_norm_eps", 1.0)


def draw_state_indices(args: Arguments, random: Generator) -> Results:
    """No row of the state twice. Tokens beyond the number of rows get -1. So does one more of
    several, which leaves the last row to show a port that counts from the end."""
    name = "conv_state_indices" if "conv_state" in args else "state_batch_indices"
    if (indices := args.get(name)) is None:
        return {}
    rows = next(len(args[it]) for it in ("conv_state", "ssm_state", "state") if it in args)
    drawn = random.permutation(max(indices.size, rows))[: indices.size]
    drawn[drawn >= rows] = -1
    if drawn.size > 2:
        drawn[drawn.argmax()] = -1
    return {name: drawn}


def _draw_sequences(args: Arguments, random: Generator) -> Results:
    """Sequences of one token and of many, of which one starts with a chunk. The second row has no
    sequence 0, and so no initial state. The convolution's first row ends in padding."""
    if "seq_idx" not in args:
        return {}
    rows, tokens = args["seq_idx"].shape
    if "cu_seqlens" in args:
        return {"seq_idx": np.searchsorted(args["cu_seqlens"][1:], [range(tokens)] * rows, "right")}
    starts = random.random((rows, tokens)) < 3 / max(tokens, 8)
    starts[:, 64:66], starts[:, :1], starts[1:2, :1] = True, False, True
    ids = starts.cumsum(1)
    if "weight" in args:
        ids[:1, tokens - tokens // 16 :] = -1
    return {"seq_idx": ids}


def _draw_selective(args: Arguments, random: Generator) -> Results:
    """Without softplus, a model has applied it already: a negative step makes a state grow."""
    drawn = _draw_sequences(args, random) | draw_state_indices(args, random)
    name, bias, has_softplus = _step_names(args)
    if not has_softplus:
        drawn[name] = np.logaddexp(0, _biased_steps(args))
        drawn |= {bias: 0.02 * np.abs(_wide(args[bias]))} if bias in args else {}
    return drawn


def _draw_mamba3_step(args: Arguments, random: Generator) -> Results:
    weights = {"Trap": (1 + np.tanh(_wide(args["Trap"]) / 2)) / 2}
    return draw_state_indices(args, random) | (weights if args["trap_after_sigmoid"] else {})


def _draw_edges(args: Arguments, random: Generator) -> Results:
    """If there are enough, the second sequence is empty and the last has one token."""
    tokens = len(args["x"])
    edges = np.sort(random.integers(0, max(tokens, 1), args["cu_seqlens"].size))
    if edges.size > 4:
        edges[2], edges[-2] = edges[1], max(tokens - 1, 0)
    edges[:1], edges[-1:] = 0, tokens
    return {"cu_seqlens": edges}


def _plant_long_step(args: Arguments, random: Generator) -> Results:
    """One step of 100 in the last head, where e^dt overflows. Its value and key shrink to a
    tenth, so that it writes no more than others. Mamba-2's clamp also gets negative steps."""
    name, value = ("delta", "u") if "u" in args else ("dt", "x")
    planted = {it: np.array(args[it], np.float32) for it in (name, value, "B")}
    steps, values, keys = planted.values()
    if "dt_min" in args and not args["dt_softplus"]:
        steps[random.random(steps.shape) < 1 / 64] = -1
    if steps.size < 2:
        return planted
    at: tuple[Any, ...]
    if "state" in args:
        at, key = (0, -1), keys[0, -1] if keys.ndim == 3 else keys[0]
    elif "u" in args:
        at = 0, -1, steps.shape[2] // 3
        key = keys[0, ..., at[2]] if keys.ndim > 2 else keys[-1]
    else:
        at = 0, steps.shape[1] // 3, -1
        key = keys[at]
    steps[at] = 100
    values[at] /= 10
    key /= 10
    return planted


def _plant_resets(args: Arguments, random: Generator) -> Results:
    """The last head forgets everything at two tokens. Their values are zero, and so small that the
    norm's eps matters. The other heads keep their memory."""
    decays, values = (np.array(args[name], np.float32) for name in ("ADT", "V"))
    tokens = decays[0, -1] if decays.ndim == 3 and decays.size else decays[..., -1:]
    rows = values[0, :, -1] if decays.ndim == 3 and decays.size else values[..., -1:, :]
    if decays.size and len(tokens) > 3:
        zero, small = len(tokens) // 3 + np.arange(2)
        tokens[[zero, small]] = -100
        rows[zero], rows[small] = 0, 5e-4 * random.standard_normal(rows[small].shape)
    return {"ADT": decays, "V": values}


def _narrowest_dtype(op: str, args: Arguments) -> str:
    names = find(op).data_type, "state", "ssm_state", "k_state"
    dtypes = (args[name].dtype.name for name in names if name in args)
    return str(max(dtypes, key=lambda dtype: FLOATS[dtype].epsilon))


def _moves(args: Arguments, dtype: str) -> Results:
    """The largest error of one rounding, for each operand. With 16-bit step sizes, transformers
    also rounds their bias, the sum and its softplus."""
    rounding = np.float32(FLOATS[dtype].epsilon / 2)
    moves = {name: rounding * np.abs(_wide(args[name])) for name in _OPERANDS if name in args}
    if "A" in args:
        name, bias, has_softplus = _step_names(args)
        if args[name].dtype.name != "float32":
            moves[name] = rounding * np.maximum(np.abs(_biased_steps(args)), has_softplus)
            if bias in args:
                moves[bias] = np.abs(_wide(cast(args[bias], dtype)) - _wide(args[bias]))
    return moves


def _allow_16_bit_operands(op: str, args: Arguments, expected: Expectations) -> None:
    """A device rounds what goes into its products: keys, queries, scores and states. That costs a
    typical element two roundings of the magnitude. Where terms cancel it costs more, which a trial
    shows. An actual rounding has 0.4 times the RMS of the largest one, and a port may make two for
    each operand, so four times the spread is seven deviations."""
    dtype = _narrowest_dtype(op, args)
    names = [name for name, it in expected.items() if it.may_widen and name not in _ANGLES]
    if dtype != "float32" and names:
        for name, spread in _sensitivity.spread(find(op), args, _moves(args, dtype), names).items():
            it = expected[name]
            it.widen(np.maximum(error_bound(it.magnitude, dtype, roundings=2), 4 * spread))


def _allow_differences_of_sums(args: Arguments, expected: Expectations) -> None:
    """A chunked scan takes a decay as exp(c[i] - c[j]), where c sums the log-decays of a chunk. The
    roundings of both sums become a relative error of the decay."""
    if "ADT" in args:
        logs = _wide(args["ADT"]).swapaxes(1, 2)
    else:
        steps = np.logaddexp(0, _biased_steps(args)) if args["dt_softplus"] else _biased_steps(args)
        logs = np.clip(steps, args["dt_min"], args["dt_max"]) * _wide(args["A"])
    sums = np.abs(np.nan_to_num(logs, posinf=0, neginf=0), dtype=np.float64).cumsum(1)
    sums[:, _LONGEST_CHUNK:] -= sums[:, :-_LONGEST_CHUNK]
    # Beyond the limit, such a port is of no use, and must sum each segment on its own.
    errors = np.minimum(2 * FLOAT32_ROUNDING * sums.max((0, 1), initial=0), 1e-3)
    for name, it in expected.items():
        if it.may_widen and name not in _ANGLES:
            it.widen(it.magnitude * (errors[:, None] if name == "out" else errors.max(initial=0)))


def _allow_cancelling(op: str, args: Arguments, expected: Expectations) -> None:
    """The gradient of an angle or a log-decay is a difference of two sums over the tokens: through
    the queries, and through the keys. Turning or scaling both alike changes nothing, so it may
    cancel to zero. The terms are x * dx, and the error follows the root of their squares."""
    values = "V" if "V" in args else "x"
    decays = expected.keys() & {"ADT_grad", "A_grad"}
    angles = expected.keys() & {"Angles_grad", "angle_state_grad"}
    if not (decays or angles) or not args[values].size:
        return
    found = _sensitivity.estimate(find(op), args, [f"{values}_grad", "Q_grad"])
    terms: Results = {}
    if decays:
        squares = np.square(_wide(args[values]) * found[f"{values}_grad"], dtype=np.float64)
        per_token = np.nan_to_num(squares, posinf=0).sum(-1).mean((0, 1))
        per_head = np.sqrt(per_token * min(args[values].shape[1], _LONGEST_CHUNK))
        terms |= {"ADT_grad": per_head[:, None], "A_grad": per_head}
    if angles and args["Q"].size:
        size = np.abs(_wide(args["Q"])) + np.abs(_wide(args["Q_bias"])).mean()
        squares = np.nan_to_num(np.square(size * found["Q_grad"], dtype=np.float64), posinf=0)
        # A pair of a head has two components, of the queries and of the keys.
        pair = np.sqrt(4 * squares.sum() / (len(size) * size.shape[-1] * args["V"].shape[2]))
        rates = math.pi * np.abs(_wide(args["DT"])).swapaxes(1, 2)[..., None]
        terms |= {"angle_state_grad": pair, "Angles_grad": pair * rates}
    for name in terms.keys() & expected.keys():
        expected[name].widen(error_bound(terms[name], args[values].dtype.name, 2e-5, 4))


def _allow_either_side_of_limits(op: str, args: Arguments, expected: Expectations) -> None:
    """A step that lies on a limit has no derivative. Upstream passes its gradient, and torch's
    `clamp` does not."""
    if not expected.keys() & {"dt_grad", "dt_bias_grad"} or args["dt_softplus"]:
        return
    is_on_limit = np.isin(
        _biased_steps(args), np.array([args["dt_min"], args["dt_max"]], np.float32)
    )
    if is_on_limit.any():
        open_part = (
            np.abs(_sensitivity.estimate(find(op), args, ["dt_grad"])["dt_grad"]) * is_on_limit
        )
        for name, part in ("dt_grad", open_part), ("dt_bias_grad", open_part.sum((0, 1))):
            if name in expected:
                expected[name].atol = expected[name].atol + np.nan_to_num(part, posinf=0)


def _wrap_angles(expected: Expectations) -> None:
    for it in (expected[n] for n in ("final_angle_state", "angle_state") if n in expected):
        it.period = it.largest = it.magnitude = 2 * math.pi
        it.atol = np.maximum(it.atol, 2e-5 * it.largest)  # an angle that stays is reduced again


def _adjust_chunked(op: str, args: Arguments, expected: Expectations) -> None:
    _allow_16_bit_operands(op, args, expected)
    _allow_differences_of_sums(args, expected)
    _allow_cancelling(op, args, expected)
    for name in expected.keys() & {"A_grad", "dt_bias_grad"}:  # each token adds such a difference
        it, dtype = expected[name], args["x"].dtype.name
        it.widen(np.maximum(1e-3 * it.magnitude, error_bound(it.magnitude, dtype, roundings=8)))
    _allow_either_side_of_limits(op, args, expected)
    _wrap_angles(expected)


def _adjust(op: str, args: Arguments, expected: Expectations) -> None:
    """The output of a token without a state is padding."""
    _allow_16_bit_operands(op, args, expected)
    for name in args.keys() & {"state_batch_indices", "conv_state_indices"}:
        mark_padding(expected, args[name] < 0, "out")
    _wrap_angles(expected)


def _adjust_convolution(op: str, args: Arguments, expected: Expectations) -> None:
    """torch adds the w terms of x's gradient in the dtype of x. Their roundings add in squares."""
    _adjust(op, args, expected)
    if it := expected.get("x_grad"):
        roundings = math.ceil(math.sqrt(args["weight"].shape[-1]))
        it.widen(error_bound(it.magnitude, it.dtype, 2e-5, roundings))


def _rules(op: str, adjust: Any = _adjust, **fields: Any) -> dict[str, Rules]:
    return {op: Rules(adjust_tolerance=functools.partial(adjust, op), **fields)}


_SELECTIVE: dict[str, Any] = {
    "default_sizes": _fit_groups,
    "draw_indices": _draw_selective,
    "plant_edges": _plant_long_step,
}
_MAMBA3: dict[str, Any] = {"default_sizes": _fit_mamba3, "plant_edges": _plant_resets}
RULES = {
    **_rules("mamba_chunk_scan_combined", _adjust_chunked, **_SELECTIVE),
    **_rules("selective_scan_fn", **_SELECTIVE),
    **_rules("selective_state_update", **_SELECTIVE),
    **_rules("mamba3_siso_combined", _adjust_chunked, **_MAMBA3),
    **_rules("mamba3_mimo", _adjust_chunked, **_MAMBA3),
    **_rules("mamba3_step", draw_indices=_draw_mamba3_step, **_MAMBA3),
    **_rules("mamba3_rotate"),
    **_rules("causal_conv1d_fn", _adjust_convolution, draw_indices=_draw_sequences),
    **_rules("causal_conv1d_update", draw_indices=draw_state_indices),
    "causal_conv1d_varlen_states": Rules(draw_indices=_draw_edges),
}
