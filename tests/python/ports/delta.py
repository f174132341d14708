"""The delta rule, token by token in float32."""

import itertools

import torch

from ports import port

_EITHER_RULE = [
    "head % H",
    "no eps in the norm",
    "a mean in the norm",
    "the state is dropped every 64 tokens",
    "the decay comes after the write",
    "o misses its own write",
    "the ragged tail is skipped",
    "decays are divided",
    "the state leaks between sequences: b=1 T=150 cu_seqlens={0,40,40,150}",
    "the initial state is ignored: stateful",
    "log(1 + exp): fused",
]


def _normalised(x, fault):
    squares = (
        x.square().mean(-1, keepdim=True)
        if fault == "a mean in the norm"
        else x.square().sum(-1, keepdim=True)
    )
    return x * torch.rsqrt(squares + (0 if fault == "no eps in the norm" else 1e-6))


def _gate(g, options, fault):
    """g is [b, T, HV, K or 1]."""
    if not options["use_gate_in_kernel"]:
        return g
    rate, bias = options["A_log"].float().exp()[:, None], options.get("dt_bias")
    x = g if bias is None else g + bias.float().reshape(g.shape[2:])
    if options.get("lower_bound"):
        return options["lower_bound"] * torch.sigmoid(rate * x)
    softplus = (
        torch.log(1 + x.exp()) if fault == "log(1 + exp)" else torch.nn.functional.softplus(x)
    )
    return -rate * softplus


def _sequence(q, k, v, g, beta, S, fault):
    decays, outs = g.exp(), [v[:0]]
    if fault == "decays are divided":
        running = torch.cat([part.cumsum(0) for part in g.split(64)]).exp()
        decays = decays * running / running
    for t in range(len(q)):
        if fault == "the state is dropped every 64 tokens" and t % 64 == 0 and t:
            S = 0 * S
        decayed = decays[t, ..., None] * S
        read = S if fault == "the decay comes after the write" else decayed
        u = beta[t, :, None] * (v[t] - (k[t, :, None] @ read)[:, 0])
        S = decayed + k[t, ..., None] * u[:, None]
        out = (q[t, :, None] @ (decayed if fault == "o misses its own write" else S)).transpose(
            0, 1
        )
        outs.append(
            0 * out if fault == "the ragged tail is skipped" and t >= len(q) // 16 * 16 else out
        )
    return torch.cat(outs), S


@port("chunk_gated_delta_rule", _EITHER_RULE)
@port("chunk_kda", [*_EITHER_RULE, "one decay for a head"])
def recurrence(q, k, v, g, beta, initial_state=None, cu_seqlens=None, fault="", **options):
    (b, T, H, K), (HV, V), dtype = q.shape, v.shape[2:], v.dtype
    q, k, v, g, beta = (x.float() for x in (q, k, v, g.reshape(b, T, HV, -1), beta))
    if options["use_qk_l2norm_in_kernel"]:
        q, k = _normalised(q, fault), _normalised(k, fault)
    if options["use_beta_sigmoid_in_kernel"]:
        beta = beta.sigmoid() * (1 + options["allow_neg_eigval"])
    g = _gate(g, options, fault)
    g = g.mean(-1, keepdim=True) if fault == "one decay for a head" else g
    heads = torch.arange(HV) % H if fault == "head % H" else torch.arange(HV) // (HV // H)
    q, k = q[:, :, heads] * (options["scale"] or K**-0.5), k[:, :, heads]

    def turned(state):
        return state.transpose(-1, -2) if options["state_v_first"] else state

    tokens, outs, states = [x.flatten(0, 1) for x in (q, k, v, g, beta)], [], []
    edges = range(0, b * T + 1, T) if cu_seqlens is None else cu_seqlens.tolist()
    for n, (start, end) in enumerate(itertools.pairwise(edges)):
        S = torch.zeros(HV, K, V) if initial_state is None else turned(initial_state[n].float())
        S = 0 * S if fault == "the initial state is ignored" else S
        S = states[-1] if fault == "the state leaks between sequences" and states else S
        out, S = _sequence(*(x[start:end] for x in tokens), S, fault)
        outs.append(out)
        states.append(S)
    final = turned(torch.stack(states)) if options["output_final_state"] else None
    return torch.cat(outs).view(b, T, HV, V).to(dtype), final
