"""Hyper-connections, as DeepSeek-V4 has them: their start, their end, and the head after the last.

The end has no module of its own. A decoder layer computes it in its `forward`, as

    post.unsqueeze(-1) * y.unsqueeze(-2) + torch.matmul(comb.transpose(-1, -2), x)

So the layer runs its own `forward` on a proxy for `self`, whose hyper-connections give stand-ins
for `post` and `comb`. These note each step, and the addition calls `mhc_post`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

import opwright
from opwright._torch import private as torch_private
from opwright.hf.layers._derivatives import is_transformed
from opwright.hf.layers._swap import (
    Replacement,
    UnrecognisedError,
    can_run,
    fixed_randn,
    is_watched,
    results_match,
)

_MAX_STREAMS = 16
_CONNECTIONS = "attn_hc", "ffn_hc"


def _check_streams(connection: Any) -> None:
    if getattr(connection, "hc_mult", 0) > _MAX_STREAMS:
        raise UnrecognisedError(f"it has over {_MAX_STREAMS} streams")


def _takes(streams: Tensor) -> bool:
    has_streams = streams.ndim == 4 and streams.shape[2] <= _MAX_STREAMS
    return has_streams and can_run(streams) and not is_transformed()


# ---- The start and the head ----


class _Collapse(Replacement):
    """A module that collapses the streams. Its `input_norm` has no weight."""

    names: ClassVar[tuple[str, str, str]]  # of phi, alpha and bias
    input_norm: Any

    @staticmethod
    def sample() -> dict[str, Any]:
        """Attributes for a trial on 3 streams of 5 channels, with which each of them matters."""
        raise NotImplementedError

    @staticmethod
    def run(module: Any, x: Tensor, norm_eps: float) -> Any:
        raise NotImplementedError

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return all(hasattr(module, name) for name in (*cls.names, "hc_mult", "input_norm"))

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        _check_streams(module)
        norm, x = type(module.input_norm), fixed_randn(2, 2, 3, 5)
        eps = "variance_epsilon" if hasattr(module.input_norm, "variance_epsilon") else "eps"
        input_norm = partial(norm.forward, SimpleNamespace(**{eps: 0.3}))
        twin = SimpleNamespace(hc_mult=3, input_norm=input_norm, **cls.sample())
        if not results_match(lambda: cls.run(twin, x, 0.3), lambda: type(module).forward(twin, x)):
            raise UnrecognisedError("it is no hyper-connection that we know")
        return {"norm": norm, "eps": eps}

    def collapse(self, x: Tensor) -> Any:
        norm = self.input_norm
        if is_watched(norm) or type(norm) is not self._opwright["norm"] or not _takes(x):
            return self._original.forward(self, x)
        if not can_run(*(getattr(self, name) for name in self.names)):
            return self._original.forward(self, x)
        return self.run(self, x, getattr(norm, self._opwright["eps"]))


class HyperConnection(_Collapse, kind="hyper_connection"):
    label = "hyper-connection"
    names = "fn", "scale", "base"

    @staticmethod
    def sample() -> dict[str, Any]:
        parameters = {
            "fn": fixed_randn(15, 15) / 4,
            "scale": fixed_randn(3),
            "base": fixed_randn(15),
        }
        return parameters | {"hc_sinkhorn_iters": 2, "hc_eps": 0.05}

    @staticmethod
    def run(module: Any, x: Tensor, norm_eps: float) -> Any:
        iterations = max(module.hc_sinkhorn_iters, 1)  # their first step is outside the loop
        collapsed, post, comb = opwright.mhc_pre_sinkhorn(
            x, module.fn, module.scale, module.base, None, iterations, module.hc_eps, norm_eps
        )
        return post, comb, collapsed

    def forward(self, hidden_streams: Tensor) -> Any:
        return self.collapse(hidden_streams)


class HyperHead(_Collapse, kind="hyper_head"):
    label = "hyper-connection head"
    names = "hc_fn", "hc_scale", "hc_base"

    @staticmethod
    def sample() -> dict[str, Any]:
        parameters = {"hc_fn": fixed_randn(3, 15) / 4, "hc_base": fixed_randn(3)}
        return parameters | {"hc_scale": fixed_randn(1), "eps": 0.05}

    @staticmethod
    def run(module: Any, x: Tensor, norm_eps: float) -> Any:
        parameters = module.hc_fn, module.hc_scale, module.hc_base
        return opwright.mhc_head(x, *parameters, module.eps, norm_eps)

    def forward(self, x: Tensor) -> Any:
        return self.collapse(x)


# ---- The end ----


class _Term:
    """Stands for `post` or `comb`, and then for its product with `rows`. `to` does not round it."""

    def __init__(self, weights: Tensor, steps: tuple[Any, ...] = (), rows: Any = None) -> None:
        self.weights, self.steps, self.rows = weights, steps, rows

    def to(self, dtype: torch.dtype) -> _Term:
        return self

    def unsqueeze(self, dim: int) -> _Term:
        return _Term(self.weights, (*self.steps, "unsqueeze", dim))

    def transpose(self, dim0: int, dim1: int) -> _Term:
        return _Term(self.weights, (*self.steps, "transpose", dim0, dim1))

    def __mul__(self, rows: Tensor) -> _Term:
        return _Term(self.weights, (*self.steps, "mul"), rows)

    def __add__(self, other: _Term) -> Any:
        if self.steps + other.steps != ("unsqueeze", -1, "mul", "transpose", -1, -2, "matmul"):
            return NotImplemented
        x, y = other.rows, self.rows.squeeze(-2)
        dtype = torch.promote_types(x.dtype, y.dtype)
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.promote_types(dtype, torch.get_autocast_dtype("cpu"))
        return opwright.mhc_post(x.to(dtype), other.weights, y, self.weights)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is torch.matmul and isinstance(args[0], _Term) and not kwargs:
            return _Term(args[0].weights, (*args[0].steps, "matmul"), args[1])
        if function is Tensor.mul and not kwargs:  # as torch.compile calls `*`
            return args[1].__mul__(args[0])
        return NotImplemented


def _with_terms(connection: Callable[..., Any], hidden_streams: Tensor) -> tuple[Any, ...]:
    post, comb, collapsed = connection(hidden_streams)
    return _Term(post), _Term(comb), collapsed


class _Layer:
    """Stands for a layer as `self`, with other children. It takes no attributes, so a `forward`
    that would store something in it fails the trial."""

    forward = None  # tells transformers' wrapper that an outer one does the checkpointing

    def __init__(self, layer: Any, children: dict[str, Any]) -> None:
        vars(self).update(children, _layer=layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"an accelerated layer's `forward` cannot set `{name}`")


def _deferring(layer: Any) -> _Layer:
    return _Layer(
        layer, {name: partial(_with_terms, getattr(layer, name)) for name in _CONNECTIONS}
    )


def _mixes_as_we_do(layer: Any, attention_results: int) -> bool:
    """Tries its `forward` with simple functions in place of all that it holds."""

    def connection(x: Tensor) -> tuple[Tensor, ...]:
        return x[..., 0].sin(), x[..., :3].cos(), x.sum(2)

    def sublayer(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden_states.tanh()

    def attention(*args: Any, **kwargs: Any) -> Any:
        y = sublayer(*args, **kwargs)
        return (y, None, None)[:attention_results] if attention_results > 1 else y

    stubs: dict[str, Any] = dict.fromkeys(torch_private.children_of(layer), sublayer)
    twin = _Layer(layer, stubs | dict.fromkeys(_CONNECTIONS, connection) | {"self_attn": attention})
    forward, x = type(layer).forward, fixed_randn(2, 2, 3, 5)
    return results_match(lambda: forward(_deferring(twin), x), lambda: forward(twin, x))


class StreamMixing(Replacement, kind="stream_mixing"):
    label = "mixing of streams"
    _known_forward: Any

    @classmethod
    def claims(cls, module: torch.nn.Module) -> bool:
        return all(hasattr(module, name) for name in _CONNECTIONS)

    @classmethod
    def recognise(cls, module: Any) -> dict[str, Any]:
        _check_streams(module.attn_hc)
        if not any(_mixes_as_we_do(module, results) for results in (1, 2, 3)):
            raise UnrecognisedError("it mixes its streams in a way that we do not know")
        return {}

    @classmethod
    def members_for(cls, original: Any) -> dict[str, Any]:
        return {"_known_forward": staticmethod(original.forward)}

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        forward = self._original.forward  # which a library may have patched since
        is_ours = forward is self._known_forward and _takes(hidden_states)
        return forward(_deferring(self) if is_ours else self, hidden_states, *args, **kwargs)
