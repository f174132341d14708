"""The parts of the Mamba layers in plain PyTorch, token by token, for float64."""

import math

import torch
import torch.nn.functional as F


def convolution(x, weight, bias):
    """x is [b, S, channels]."""
    padded = F.pad(x.mT, (weight.shape[1] - 1, 0))
    return F.conv1d(padded, weight[:, None], bias, groups=len(weight)).mT


def norm(x, weight, eps, z=None, groups=1, norm_before_gate=True):
    gate = 1 if z is None else F.silu(z)
    x = (x if norm_before_gate else x * gate).unflatten(-1, (groups, -1))
    x = (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight
    return x * gate if norm_before_gate else x


def scan1(x, dt, A, B, C, D):
    """x and dt are [b, S, dim]; B and C are [b, S, 1 or dim, N]."""
    h, ys = 0, []
    for t in range(x.shape[1]):
        h = (dt[:, t, :, None] * A).exp() * h + (dt * x)[:, t, :, None] * B[:, t]
        ys.append((h * C[:, t]).sum(-1))
    return torch.stack(ys, 1) + D * x, h


def scan2(x, dt, A, B, C, D, h=0):
    """x is [b, S, H, P], and dt has been through softplus."""
    B, C = (t.repeat_interleave(len(A) // t.shape[2], 2)[:, :, :, None] for t in (B, C))
    ys = []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        h = (step * A[:, None, None]).exp() * h + step * x[:, t, ..., None] * B[:, t]
        ys.append((h * C[:, t]).sum(-1))
    return torch.stack(ys, 1) + D.view(len(A), -1) * x, h


def turned(x, theta, is_pairwise):
    """x is [..., R, H, N] and theta [..., H, Na]."""
    first = torch.arange(theta.shape[-1]) * (2 if is_pairwise else 1)
    second = first + (1 if is_pairwise else x.shape[-1] // 2)
    pairs = torch.complex(x[..., first], x[..., second]) * (1j * theta.unsqueeze(-3)).exp()
    return x.index_copy(-1, first, pairs.real).index_copy(-1, second, pairs.imag)


def step3(h, last_v, last_k, v, k, q, A, dt, trap):
    """v, k and q are [b, R, H, ...]. Returns h . q, and h."""
    decay, dt, trap = (t[..., None, None] for t in ((A * dt).exp(), dt, trap))
    last, now = (torch.einsum("brhp,brhn->bhpn", *pair) for pair in ((last_v, last_k), (v, k)))
    h = decay * (h + (1 - trap) * dt * last) + trap * dt * now
    return torch.einsum("bhpn,brhn->brhp", h, q), h


def mamba2_after_projection(projected, p, H, P, G, **options):
    """`p` has the layer's parameters by name. Returns what `out_proj` takes, and the last state."""
    channels = len(p["conv1d.weight"])
    bypass, keys = (projected.shape[-1] - channels - H * P - H) // 2, (channels - H * P) // 2
    z0, x0, z, signal, dt = projected.split([bypass, bypass, H * P, channels, H], -1)
    signal = convolution(signal, p["conv1d.weight"].flatten(1), p.get("conv1d.bias"))
    x, B, C = options.get("activation", F.silu)(signal).split([H * P, keys, keys], -1)
    dt = F.softplus(dt + p["dt_bias"]).clamp(*options.get("dt_limit", (0, math.inf)))
    B, C = B.unflatten(-1, (G, -1)), C.unflatten(-1, (G, -1))
    A = p["A"] if "A" in p else -p["A_log"].exp()
    y, h = scan2(x.unflatten(-1, (H, P)), dt, A, B, C, p["D"], options.get("h", 0))
    if p.get("norm.weight") is None:
        y = y.flatten(2) * F.silu(z)
    else:
        y = norm(y.flatten(2), p["norm.weight"], 1e-5, z, G, options["norm_before_gate"])
    return torch.cat([F.silu(z0) * x0, y], -1), h


def _linear(x, p, name):
    return F.linear(x, p[f"{name}.weight"], p.get(f"{name}.bias"))


def mamba1_layer(u, p, **_):
    x, z = _linear(u, p, "in_proj").chunk(2, -1)
    x = F.silu(convolution(x, p["conv1d.weight"][:, 0], p.get("conv1d.bias")))
    rank, N = p["dt_proj.weight"].shape[1], p["A_log"].shape[1]
    dt, B, C = _linear(x, p, "x_proj").split([rank, N, N], -1)
    dt = F.softplus(_linear(dt, p, "dt_proj"))
    y, _ = scan1(x, dt, -p["A_log"].exp(), B[:, :, None], C[:, :, None], p["D"])
    return _linear(y * F.silu(z), p, "out_proj")


def mamba2_layer(u, p, headdim, ngroups=1, **options):
    sizes, options = (len(p["A_log"]), headdim, ngroups), {"norm_before_gate": False} | options
    y, _ = mamba2_after_projection(_linear(u, p, "in_proj"), p, *sizes, **options)
    return _linear(y, p, "out_proj")


def mamba3_layer(u, p, headdim, ngroups=1, A_floor=1e-4, A_activation="heavy_tail", **_):
    (H, R, N), is_mimo = p["B_bias"].shape, "mimo_x" in p
    widths = [H * headdim] * 2 + [R * ngroups * N] * 2 + [H] * 3
    projected = _linear(u, p, "in_proj")
    z, x, B, C, dt, A, trap, rates = projected.split(
        [*widths, projected.shape[-1] - sum(widths)], -1
    )
    dt = F.softplus(dt + p["dt_bias"])
    A = F.softplus(A) if A_activation == "softplus" else torch.where(A >= 0, 1 + A, 1 / (1 - A))
    theta = (math.pi * rates.tanh()[:, :, None] * dt[..., None]).cumsum(1)

    def keys(values, name):
        values = norm(values.unflatten(-1, (R, ngroups, N)), p[f"{name}_norm.weight"], 1e-5)
        values = values.repeat_interleave(H // ngroups, 3) + p[f"{name}_bias"].transpose(0, 1)
        return turned(values, theta, not is_mimo)

    def spread(values, name):
        return values * p[name].transpose(0, 1) if is_mimo else values

    k, q, v = keys(B, "B"), keys(C, "C"), spread(x.unflatten(-1, (1, H, -1)), "mimo_x")
    h, last, ys = 0, (0 * v[:, 0], 0 * k[:, 0]), []
    for t in range(u.shape[1]):
        scalars = -A[:, t].clamp(min=A_floor), dt[:, t], trap[:, t].sigmoid()
        y, h = step3(h, *last, v[:, t], k[:, t], q[:, t], *scalars)
        ys, last = [*ys, y], (v[:, t], k[:, t])
    y = torch.stack(ys, 1) + p["D"][:, None] * v
    if "norm.weight" in p:
        y = norm(y, p["norm.weight"].view(H, -1), 1e-5)
    y = y * F.silu(spread(z.unflatten(-1, (1, H, -1)), "mimo_z"))
    return _linear(spread(y, "mimo_o").sum(2).flatten(2), p, "out_proj")
