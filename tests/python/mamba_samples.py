"""Named arguments for the Mamba ops."""

import torch

import opwright as opw
from opwright._schema import find


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


def _normal(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def mamba1(b, L, dim=20, N=6):
    inputs = _normal(u=(b, dim, L), delta=(b, dim, L), B=(b, N, L), C=(b, N, L), z=(b, dim, L))
    inputs |= _normal(D=dim, delta_bias=dim)
    return inputs | {"A": -2 * torch.rand(dim, N), "delta_softplus": True}


def mamba2(b, S, H=4, P=6, G=2, N=8):
    inputs = _normal(x=(b, S, H, P), dt=(b, S, H), B=(b, S, G, N), C=(b, S, G, N), z=(b, S, H, P))
    return {**inputs, "A": -torch.rand(H), **_normal(D=H, dt_bias=H), "dt_softplus": True}


def mamba3(b, S, R=None, H=4, P=6, G=2, N=8):
    ranks = (R,) if R else ()
    keys, biases, values = (b, S, *ranks, G, N), (H, *ranks, N), (b, S, H, P)
    inputs = _normal(Q=keys, K=keys, V=values, Z=values, Q_bias=biases, K_bias=biases, D=H)
    inputs |= _normal(Trap=(b, H, S), Angles=(b, S, H, N // 4))
    inputs |= {"ADT": -torch.rand(b, H, S) / 2, "DT": torch.rand(b, H, S)}
    return inputs | (_normal(MIMO_V=(H, R, P), MIMO_Z=(H, R, P), MIMO_Out=(H, R, P)) if R else {})


def mamba3_states(n, R=None, H=4, P=6, N=8):
    k = (n, R, H, N) if R else (n, H, N)
    return _normal(angle_state=(n, H, N // 4), ssm_state=(n, H, P, N), k_state=k, v_state=(n, H, P))


def rotation(b, R=3, H=4, N=8):
    keys, angles = (b, R, H, N), (b, H, N // 4)
    inputs = _normal(q=keys, k=keys, angle_state=angles, angle_proj=angles)
    return inputs | {"dt": torch.rand(b, H)} | _normal(bias_q=keys[1:], bias_k=keys[1:])


def tokens(inputs, which):
    """The inputs of a scan on some of the tokens, or of a step on one."""
    by_token = "x", "dt", "B", "C", "z", "Q", "K", "V", "Z", "Angles"
    cut = {name: inputs[name][:, which] for name in by_token if name in inputs}
    return inputs | cut | {n: inputs[n][..., which] for n in ("ADT", "DT", "Trap") if n in inputs}


def update(inputs, state):
    """From one token's inputs of the Mamba-2 scan to those of selective_state_update."""
    H, P, N = state.shape[1:]
    wide = {
        name: inputs[name][..., None].expand(*inputs[name].shape, P)
        for name in ("dt", "D", "dt_bias")
    }
    return inputs | wide | {"A": inputs["A"][:, None, None].expand(H, P, N), "state": state}


def _forward(op, size):
    rows, squares = (2, 3, 4 * size), (2, 3, size, 4, 4)
    cumsum = _normal(ddA_cs=rows, ddA_cs_rev=rows, dA_cs=rows, dA_cs_rev=rows) | {"chunk_size": 4}
    taps, edges = _normal(weight=(size, 4), bias=size), indices(0, 2, size)
    return {
        "selective_scan_fn": [
            mamba1(2, size) | _normal(initial_state=(2, 20, 6)),
            mamba1(2, size)
            | _normal(B=(20, 6), C=(2, 4, 6, size))
            | {"u": torch.randn(2, size, 20).mT},
        ],
        "mamba_chunk_scan_combined": [mamba2(2, size) | _normal(initial_states=(2, 4, 6, 8))],
        "mamba3_siso_combined": [mamba3(1, size) | mamba3_states(2) | {"cu_seqlens": edges}],
        "mamba3_mimo": [mamba3(2, size, 3), mamba3(2, size, 2) | {"MIMO_Out": None}],
        "selective_state_update": [update(tokens(mamba2(size, 1), 0), torch.randn(size, 4, 6, 8))],
        "mamba3_step": [tokens(mamba3(size, 1, R), 0) | mamba3_states(size, R) for R in (None, 3)],
        "mamba3_rotate": [rotation(size)],
        "causal_conv1d_fn": [{"x": torch.randn(2, size + 1, size).mT, "activation": "silu"} | taps],
        "causal_conv1d_update": [
            _normal(x=(2, size), conv_state=(2, size, 4)) | taps,
            _normal(x=(2, size), conv_state=(3, size, 4))
            | taps
            | {"conv_state_indices": indices(2, -1)},
        ],
        "causal_conv1d_varlen_states": [
            _normal(x=(size, 3)) | {"cu_seqlens": edges, "state_len": 4}
        ],
        "rmsnorm_gated": [_normal(x=(size, 12), weight=12, z=(size, 12)) | {"group_size": 4}],
        "bwd_dadt_cumsum_fused": [cumsum],
        "dacs_segsum": [
            {"da": -torch.rand(2, 3, 3 * size), "chunk_size": 4},
            {"da": -torch.rand(2, 3, size), "chunk_size": 4, "cu_seqlens": edges},
        ],
        "bwd_segsum_dadt": [_normal(dSSdA=squares, segsum=squares, ddt_out=rows)],
        "bwd_dadt_fused": [_normal(dSSdA=squares, segsum=squares) | cumsum],
        "bwd_dtrap_ddt": [_normal(trap=rows, dt=rows, dfactor=rows, dgamma_diag=rows)],
    }[op]


def leaves_of(inputs):
    floats = {n: v for n, v in inputs.items() if torch.is_tensor(v) and v.is_floating_point()}
    return {name: value.requires_grad_() for name, value in floats.items()}


def of(op, size):
    forward = op.removesuffix("_grad")
    for inputs in _forward(forward, size):
        if forward != op:
            inputs["out_grad"] = torch.randn(getattr(opw, forward)(**inputs).shape)
        elif find(op).backward:
            leaves_of(inputs)
        yield inputs
