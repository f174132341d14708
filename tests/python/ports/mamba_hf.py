"""The torch code of transformers' Mamba models, which rounds step sizes and states to 16 bits."""

import importlib

import torch

from ports import port


def _function(model, name):
    try:
        module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    except ImportError:
        raise NotImplementedError("transformers is not installed") from None
    return getattr(module, name)


@port("mamba_chunk_scan_combined")
def chunk_scan(
    x,
    dt,
    A,
    B,
    C,
    chunk_size,
    D,
    dt_bias,
    initial_states,
    dt_softplus,
    dt_limit,
    return_final_states,
):
    if D is not None and D.ndim > 1:
        raise NotImplementedError("one D for a head")
    scan = _function("mamba2", "mamba2_chunk_scan")
    arguments = x, dt, A, B, C, chunk_size, D, dt_bias, initial_states, dt_softplus, dt_limit
    out, state = scan(*arguments, return_final_states=True)
    return out.to(x.dtype), state if return_final_states else None


@port("selective_scan_fn")
def token_loop(u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state):
    """It has one group, so it runs once for each."""
    if B.ndim != C.ndim or B.ndim == 2 or u.shape[2] > 512:
        raise NotImplementedError("B and C of one form, for a few tokens")
    B, C = (it if it.ndim == 4 else it[:, None] for it in (B, C))
    scan, width, results = _function("mamba", "mamba_selective_scan"), len(A) // B.shape[1], []
    for group in range(B.shape[1]):
        own = slice(group * width, (group + 1) * width)
        rest = (
            None if it is None else it[at]
            for it, at in ((D, own), (z, (..., own, slice(None))), (delta_bias, own))
        )
        arguments = u[:, own], delta[:, own], A[own], B[:, group], C[:, group], *rest
        results.append(scan(*arguments, delta_softplus, return_last_state=True))
    out, state = (torch.cat(parts, 1) for parts in zip(*results, strict=True))
    return out.to(u.dtype), state if return_last_state else None


@port("selective_state_update")
def state_update(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus):
    if x.ndim == 2:
        update = _function("mamba", "mamba_selective_state_update")
    else:
        update = _function("mamba2", "mamba2_selective_state_update")
        B, C = (it if it.ndim == 3 else it[:, None] for it in (B, C))
    return update(state, x, dt, A, B, C, D, dt_bias, dt_softplus, z)


@port("causal_conv1d_fn")
def conv1d(x, weight, bias, activation):
    return _function("mamba2", "causal_conv1d_fn")(x, weight, bias, activation)


@port("causal_conv1d_update")
def conv1d_update(x, conv_state, weight, bias, activation):
    if not conv_state.numel():
        raise NotImplementedError("a history of one token or more")
    update = _function("mamba2", "causal_conv1d_update")
    return update(torch.atleast_3d(x), conv_state, weight, bias, activation).reshape(x.shape)
