"""The Mamba scans and their steps. Mamba-2 and Mamba-3 go chunk by chunk, as GPU kernels do."""

import itertools
import math

import torch
import torch.nn.functional as F

from ports import port

_CARRY_FAULTS = [
    "the state is dropped every 256",
    "only the last chunk's state is carried",
    "the ragged tail is skipped",
    "decays are divided",
    "head % G",
]
_STEP_SIZE_FAULTS = ["log(1 + exp)", "the bias comes after softplus", "softplus stops at 20"]
_NORMED = "fuse_pregate_headwise_rms_norm=true"
_MAMBA3_FAULTS = [
    "the other pairing",
    "the bias is not turned",
    "tanh is (e^2x - 1) / (e^2x + 1)",
    "lambda and 1 - lambda are swapped",
    "D comes after the gate",
    f"eps = 0: {_NORMED}",
    f"eps = 1e-6: {_NORMED}",
    f"eps is always 1e-5: {_NORMED} outproj_norm_eps=0.1",
]
_PACKED = "b=1 S=150 n=4 cu_seqlens={0,1,70,70,150}"


def _floats(*tensors):
    return [None if it is None else it.float() for it in tensors]


def _per_head(x, heads, axis, fault):
    groups, index = x.shape[axis], torch.arange(heads)
    return x.index_select(axis, index % groups if fault == "head % G" else index * groups // heads)


def _step_sizes(dt, bias, has_softplus, fault):
    bias = 0 if bias is None else bias.float()
    if fault == "the bias comes after softplus":
        return (F.softplus(dt.float()) + bias).abs()
    dt = dt.float() + bias
    if fault == "log(1 + exp)":
        return torch.log(1 + dt.exp())
    dt = dt.clamp(max=20) if fault == "softplus stops at 20" else dt
    return F.softplus(dt) if has_softplus else dt


def _gated(y, skip, z, fault):
    gate = 1 if z is None else F.silu(z.float())
    gate = z.float().sigmoid() if fault == "the gate is a sigmoid" else gate
    return y * gate + skip if fault == "D comes after the gate" else (y + skip) * gate


def _chunks(q, k, v, a, own, later, M, dtype, length, fault):
    """Of one sequence. q, k and v are [H, S, R, N or P]; a token's log-decay and its weights in its
    own output and in later ones are [H, S]. The operands of each product are rounded to `dtype`."""

    def rounded(x):
        return x.to(dtype).float()

    if fault.startswith("the state is dropped"):
        length = int(fault.split()[-1])
    rank, outs = q.shape[2], []
    q, k, v = (rounded(x).flatten(1, 2).split(length * rank, 1) for x in (q, k, v))
    scalars = (x.split(length, 1) for x in (a, own, later))
    for qc, kc, vc, ac, own_c, later_c in zip(q, k, v, *scalars, strict=True):
        c = ac.cumsum(1)
        is_earlier = torch.ones(c.shape[1], c.shape[1], dtype=torch.bool).tril(-1)
        decays = torch.where(is_earlier, c[..., None] - c[:, None], -math.inf).exp()
        if fault == "decays are divided":
            decays = (c.exp()[..., None] * (-c).exp()[:, None]).tril(-1)
        weights = decays * later_c[:, None] + own_c.diag_embed()
        weights = weights.repeat_interleave(rank, 1).repeat_interleave(rank, 2)
        reads, writes = (
            x.repeat_interleave(rank, 1)[..., None]
            for x in (c.exp(), (c[:, -1:] - c).exp() * later_c)
        )
        y = reads * (qc @ rounded(M).mT) + rounded(weights * (qc @ kc.mT)) @ vc
        outs.append(0 * y if fault == "the ragged tail is skipped" and c.shape[1] < length else y)
        kept = 0 if fault == "only the last chunk's state is carried" else c[:, -1:, None].exp()
        M = kept * M + vc.mT @ rounded(writes * kc)
        M = 0 * M if fault.startswith("the state is dropped") and c.shape[1] == length else M
    return torch.cat(outs, 1).unflatten(1, (-1, rank)), M


@port(
    "mamba_chunk_scan_combined",
    [
        *_CARRY_FAULTS,
        *_STEP_SIZE_FAULTS,
        "D is scaled by the step",
        "the gate is a sigmoid: z=auto",
        "no clamp: dt_limit=(0.05,0.5)",
        "no clamp: dt_softplus=false",
        "the clamp passes gradients: dt_limit=(0.05,0.5)",
        "the initial state is ignored: stateful",
        "seq_idx is ignored: seq_idx=auto",
        "any first sequence gets the initial state: seq_idx=auto initial_states=auto",
    ],
    subtle=["the operands are bfloat16"],
)
def mamba2(x, dt, A, B, C, D=None, z=None, dt_bias=None, seq_idx=None, fault="", **options):
    (b, S, H, P), dtype = x.shape, x.dtype
    raw = _step_sizes(dt, dt_bias, options["dt_softplus"], fault)
    steps = raw if fault == "no clamp" else raw.clamp(*options["dt_limit"])
    steps = raw + (steps - raw).detach() if fault == "the clamp passes gradients" else steps
    q, k = (_per_head(it.float(), H, 2, fault) for it in (C, B))
    tensors = [it.transpose(1, 2)[:, :, :, None] for it in (q, k, x.float())]
    tensors += [it.mT for it in (steps * A.float(), steps, steps)]
    if seq_idx is None or fault == "seq_idx is ignored":
        seq_idx = torch.zeros(b, S)
    operands = torch.bfloat16 if fault == "the operands are bfloat16" else dtype
    initial, outs, finals, ends = options.get("initial_states"), [], [], []
    for row in range(b):
        ids, lengths = seq_idx[row].unique_consecutive(return_counts=True)
        parts = zip(*(it[row].split(lengths.tolist(), 1) for it in tensors), strict=True)
        for n, part in enumerate(parts):
            M = torch.zeros(H, P, B.shape[-1])
            is_first = (n if fault == "any first sequence gets the initial state" else ids[n]) == 0
            if initial is not None and is_first and fault != "the initial state is ignored":
                M = initial[row].float()
            y, M = _chunks(*part, M, operands, options["chunk_size"], fault)
            outs.append(y[:, :, 0].transpose(0, 1))
            ends.append(M)
        finals.append(M)
    skip = 0 if D is None else D.float().view(H, -1) * x.float()
    skip = skip * steps[..., None] if fault == "D is scaled by the step" else skip
    results = {"out": _gated(torch.cat(outs).view(x.shape), skip, z, fault).to(dtype)}
    results["final_states"] = results["varlen_states"] = torch.stack(finals)
    if (edges := options.get("cu_seqlens")) is not None:
        if len(ends) != edges.diff().count_nonzero():
            raise NotImplementedError("cu_seqlens without seq_idx")
        states = [ends.pop(0) if length else 0 * M for length in edges.diff()]
        results["varlen_states"] = torch.stack(states)
    results["varlen_states"] = results["varlen_states"].detach()
    return results


def _turned(x, theta, is_pairwise):
    count, half = theta.shape[-1], x.shape[-1] // 2
    first = 2 * torch.arange(count) if is_pairwise else torch.arange(count)
    second = first + (1 if is_pairwise else half)
    x0, x1, cos, sin = x[..., first], x[..., second], theta.cos(), theta.sin()
    turned = torch.cat([x0 * cos - x1 * sin, x0 * sin + x1 * cos], -1)
    return x.index_copy(-1, torch.cat([first, second]), turned)


def _turns(rates, dt, fault):
    grown = (2 * rates).exp()
    is_naive = fault == "tanh is (e^2x - 1) / (e^2x + 1)"
    return math.pi * dt[..., None] * ((grown - 1) / (grown + 1) if is_naive else rates.tanh())


def _mamba3_sequence(Q, K, V, a, dt, lam, rates, state, biases, spread, settings, fault):
    """Q and K are [H, S, R, N] and V is [H, S, P]. The state's k is [H, R, N]."""
    (theta, h, k_last, v_last), (is_pairwise, dtype, length) = state, settings
    turns = _turns(rates, dt, fault)
    if fault == "the angles restart with each chunk":
        thetas = torch.cat([part.cumsum(1) for part in turns.split(length, 1)], 1)
    else:
        thetas = (theta[:, None] + turns.cumsum(1)) % (2 * math.pi)
    q, k = (
        _turned(x, thetas[:, :, None], is_pairwise) + bias[:, None]
        if fault == "the bias is not turned"
        else _turned(x + bias[:, None], thetas[:, :, None], is_pairwise)
        for x, bias in zip((Q, K), biases, strict=True)
    )
    lam = 1 - lam if fault == "lambda and 1 - lambda are swapped" else lam
    own, before = lam * dt, (1 - lam) * dt
    if fault == "the trapezoid stops at a chunk's edge":
        before = before * (torch.arange(dt.shape[1]) % length > 0)
    if fault != "the last k and v are ignored":
        h = h + before[:, :1, None] * ((v_last[:, None] * spread).mT @ k_last)
    later = own + F.pad(before[:, 1:], (0, 1))
    y, h = _chunks(q, k, V[:, :, None] * spread[:, None], a, own, later, h, dtype, length, fault)
    return y, (thetas[:, -1], h, k[:, -1], V[:, -1])


def _mamba3_output(y, V, spread, options, fault):
    """From y of [b, S, H, R, P]."""
    names = "D", "Z", "MIMO_Z", "MIMO_Out", "outproj_norm_weight"
    D, Z, gate_spread, gather, gain = _floats(*map(options.get, names))
    values = V[..., None, :] * (1 if fault == "D misses MIMO_V" else spread)
    skip = 0 if D is None else D[:, None, None] * values
    if options["fuse_pregate_headwise_rms_norm"]:
        wrong = {"eps = 0": 0, "eps = 1e-6": 1e-6, "eps is always 1e-5": 1e-5}
        y, skip, eps = y + skip, 0, wrong.get(fault, options["outproj_norm_eps"])
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
        y = y if gain is None else y * gain[:, None]
    if Z is not None:
        Z = Z[..., None, :] * (1 if gate_spread is None or fault == "no MIMO_Z" else gate_spread)
    out = _gated(y, skip, Z, fault)
    if options.get("MIMO_V") is None:
        return out[..., 0, :]
    return out.transpose(2, 3) if gather is None else (out * gather).sum(-2)


_MAMBA3_SCAN_FAULTS = [
    *_CARRY_FAULTS,
    *_MAMBA3_FAULTS,
    "the state is dropped every 16",
    "the angles restart with each chunk",
    "the trapezoid stops at a chunk's edge",
    "the last k and v are ignored: stateful",
    f"the state leaks between sequences: {_PACKED}",
]


@port("mamba3_siso_combined", _MAMBA3_SCAN_FAULTS)
@port("mamba3_mimo", ["the state is dropped every 256", "head % G", "no MIMO_Z", "D misses MIMO_V"])
def mamba3(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, fault="", **options):
    (b, S, H, P), N, dtype, is_siso = V.shape, Q.shape[-1], V.dtype, Q.ndim == 4
    Q, K, V, ADT, DT, Trap, Angles = _floats(Q, K, V, ADT, DT, Trap, Angles)
    Q, K = (_per_head(x[:, :, None] if is_siso else x, H, 3, fault).movedim(3, 1) for x in (Q, K))
    biases = [it.float().reshape(H, -1, N) for it in (Q_bias, K_bias)]
    spread = torch.ones(H, 1, P) if is_siso else options["MIMO_V"].float()
    lam = Trap if options.get("trap_after_sigmoid") else Trap.sigmoid()
    tokens = Q, K, V.transpose(1, 2), ADT, DT, lam, Angles.transpose(1, 2)
    tokens = [x.transpose(0, 1).flatten(1, 2) for x in tokens]
    edges = options.get("cu_seqlens")
    edges = range(0, b * S + 1, S) if edges is None else edges.tolist()
    n, R = len(edges) - 1, spread.shape[1]
    shapes = {"angle": (H, Angles.shape[-1]), "ssm": (H, P, N), "k": (R, H, N), "v": (H, P)}
    initial = [
        options.get(f"{name}_state", torch.zeros(n, *shape)).float().reshape(n, *shape)
        for name, shape in shapes.items()
    ]
    initial[2] = initial[2].transpose(1, 2)
    settings = is_siso != (fault == "the other pairing"), dtype, options.get("chunk_size", 1)
    outs, finals = [], []
    for i, (start, end) in enumerate(itertools.pairwise(edges)):
        state = [it[i] for it in initial]
        state = finals[-1] if fault == "the state leaks between sequences" and i else state
        if end > start:
            part = (x[:, start:end] for x in tokens)
            y, state = _mamba3_sequence(*part, state, biases, spread, settings, fault)
            outs.append(y.transpose(0, 1))
        finals.append(state)
    out = _mamba3_output(torch.cat(outs).view(b, S, H, R, P), V, spread, options, fault)
    theta, h, k, v = map(torch.stack, zip(*finals, strict=True))
    return out.to(dtype), theta, h, k[:, :, 0] if is_siso else k.transpose(1, 2), v


def _rows(indices, count, fault):
    """Each token's row of a pool of states, and whether it has one."""
    rows = torch.arange(count) if indices is None or fault == "the indices are ignored" else indices
    return rows.long(), (rows >= 0) | (fault == "a negative index counts from the end")


@port(
    "mamba3_step",
    [
        *_MAMBA3_FAULTS[:-1],
        "head % G",
        "the last k and v are ignored",
        "the last v is not stored",
        "no MIMO_Z: mimo",
        "the indices are ignored: pooled",
    ],
)
def mamba3_step(Q, K, V, ADT, DT, Trap, Angles, state_batch_indices=None, fault="", **options):
    rows, has_row = _rows(state_batch_indices, len(V), fault)
    pools = {name: options[name] for name in ("angle_state", "ssm_state", "k_state", "v_state")}
    options |= {name: pool[rows] for name, pool in pools.items()}
    options |= {"Z": options["Z"][:, None]} if "Z" in options else {}
    tokens = *(x[:, None] for x in (Q, K, V)), *(x[..., None] for x in (ADT, DT, Trap))
    out, *states = mamba3(*tokens, Angles=Angles[:, None], fault=fault, **options)
    for (name, pool), state in zip(pools.items(), states, strict=True):
        if (name, fault) != ("v_state", "the last v is not stored"):
            pool[rows[has_row]] = state[has_row].to(pool.dtype)
    return out[:, 0]


@port(
    "mamba3_rotate",
    [
        *_MAMBA3_FAULTS[:3],
        "theta is reduced",
        "the last theta turns",
        "conjugate is ignored: conjugate=true",
    ],
)
def mamba3_rotate(
    q, k, angle_state, angle_proj, dt, conjugate, rotate_pairwise, fault="", **biases
):
    theta = angle_state + _turns(angle_proj.float(), dt, fault)
    turn = (angle_state if fault == "the last theta turns" else theta)[:, None]
    turn = -turn if conjugate and fault != "conjugate is ignored" else turn
    is_pairwise, outs = rotate_pairwise != (fault == "the other pairing"), []
    for x, bias in (q, biases.get("bias_q", 0)), (k, biases.get("bias_k", 0)):
        before, after = (0, bias) if fault == "the bias is not turned" else (bias, 0)
        biased = (x + before).to(x.dtype).float()
        outs.append((_turned(biased, turn, is_pairwise) + after).to(x.dtype))
    return *outs, theta % (2 * math.pi) if fault == "theta is reduced" else theta


@port(
    "selective_state_update",
    [
        *_STEP_SIZE_FAULTS,
        "head % G",
        "one decay for a head",
        "out reads the old state",
        "D comes after the gate: z=auto",
        "the indices are ignored: pooled",
        "a negative index counts from the end: pooled",
    ],
)
def selective_step(state, x, dt, A, B, C, D=None, z=None, dt_bias=None, fault="", **options):
    rows, has_row = _rows(options.get("state_batch_indices"), len(x), fault)
    steps = _step_sizes(dt, dt_bias, options["dt_softplus"], fault)[..., None]
    B, C = (_per_head(it.float().view(len(x), -1, A.shape[-1]), len(A), 1, fault) for it in (B, C))
    B, C = (it[:, :, None] if x.ndim == 3 else it for it in (B, C))
    A = A[:, :1, :1] if fault == "one decay for a head" else A
    old = state[rows].float()
    new = (steps * A).exp() * old + steps * x[..., None] * B
    state[rows[has_row]] = new[has_row].to(state.dtype)
    y = ((old if fault == "out reads the old state" else new) * C).sum(-1)
    return _gated(y, 0 if D is None else D * x, z, fault).to(x.dtype)


@port(
    "selective_scan_fn",
    [
        *_STEP_SIZE_FAULTS,
        "head % G",
        "the state is dropped every 256",
        "one decay for a channel",
        "D comes after the gate",
        "the initial state is ignored: stateful",
        "seq_idx is ignored: seq_idx=auto",
    ],
)
def mamba1(u, delta, A, B, C, D=None, z=None, delta_bias=None, fault="", **options):
    """An associative scan over [b, dim, N, L], in log2(L) rounds."""
    (b, dim, L), bias = u.shape, None if delta_bias is None else delta_bias[:, None]
    steps = _step_sizes(delta, bias, options["delta_softplus"], fault)[:, :, None]
    B, C = (
        it[..., None]
        if it.ndim == 2
        else _per_head(it.reshape(b, -1, A.shape[1], L), dim, 1, fault)
        for it in _floats(B, C)
    )
    A = A.mean(1, keepdim=True) if fault == "one decay for a channel" else A
    decays, h = (steps * A[..., None]).exp(), steps * u[:, :, None] * B
    if "seq_idx" in options and fault != "seq_idx is ignored":
        decays = decays * (F.pad(options["seq_idx"], (1, 0)).diff() == 0)[:, None, None]
    if fault == "the state is dropped every 256":
        decays = decays * (torch.arange(L) % 256 > 0)
    for shift in (2**i for i in range((L - 1).bit_length())):
        h = h + decays * F.pad(h, (shift, -shift))
        decays = decays * F.pad(decays, (shift, -shift), value=1)
    if "initial_state" in options and fault != "the initial state is ignored":
        h = h + decays * options["initial_state"][..., None]
    skip = 0 if D is None else D[:, None] * u
    return _gated((h * C).sum(2), skip, z, fault).to(u.dtype), h[..., -1]
