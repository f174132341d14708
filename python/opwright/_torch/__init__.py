"""Makes every op a `torch.ops.opwright.<op>`. Imported as soon as both packages are."""

from __future__ import annotations

import os
import warnings

import torch

from opwright import _host, _import_hook, _native, _schema


def _default_threads() -> int:
    """torch does not tell whether its count was set. It would not choose more than the CPUs."""
    count = torch.get_num_threads()
    return count if count <= (os.cpu_count() or 0) else 0


def _install() -> None:
    from opwright._torch import autograd, dispatch, flops, library, private, recomputation

    for op in _schema.OPS:
        dispatch.OPS.append(library.define(op))
    for defined in dispatch.OPS:
        autograd.register(defined, dispatch.OPS)
    # That module imports Triton, which takes long.
    _import_hook.when_imported("torch.utils.flop_counter", lambda: flops.register(dispatch.OPS))

    _native.bind_torch(
        {
            "tensor_type": torch.Tensor,
            "parameter_type": torch.nn.Parameter,
            "exchange_api": getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
            "dtypes": library.DTYPES,
            "empty_like": torch.empty_like,
            "is_neg": torch.empty(0, device="meta").is_neg,
            "requires_grad": torch.Tensor.requires_grad,
            "dispatch": dispatch.dispatch,
            "refuse": library.refuse,
            "is_grad_enabled": torch.is_grad_enabled,
            "get_num_threads": torch.get_num_threads,
            "default_threads": _default_threads(),
            "increment_version": torch.autograd.graph.increment_version,
            "current_stream": private.current_raw_stream,
            "is_in_backward": recomputation.is_in_backward,
            **private.direct_call_hooks(),
        }
    )
    _host.dispatch = dispatch.dispatch
    _host.is_compiling = torch.compiler.is_dynamo_compiling
    _host.unless_recomputed = recomputation.unless_recomputed


if torch.__version__ >= "2.10.0a0":
    _install()
else:
    warnings.warn(
        f"opwright needs torch 2.10 or newer, not {torch.__version__}; "
        "it will treat tensors as plain arrays, without autograd",
        stacklevel=1,
    )
