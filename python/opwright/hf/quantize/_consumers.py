"""Finds all consumers of the result of a norm or a linear layer (a producer), by tracing each op.

Dividing a channel of that result by a factor, and multiplying the consumers' weights for that
channel by the same, keeps the model's function only if
- the result goes nowhere but into products with weights, perhaps by way of copies and elementwise
  multiplications, which carry a factor along;
- those weights multiply nothing else, and the producer's weights serve the producer alone;
- no weight nearby went unused, since other inputs may take a branch on which it meets the result.
"""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedModel

from opwright._torch import private as torch_private
from opwright.hf.layers._linear import LINEAR, is_plain
from opwright.hf.layers._swap import results_match
from opwright.hf.quantize._calibration import Batch
from opwright.hf.quantize._convert import matrices_of
from opwright.hf.quantize._roles import path_to_root
from opwright.nn._quantized import Quantized

# The positions of the input and of the weights, and the weights' axis that meets the channels.
_PRODUCTS = {
    "aten::mm": (0, (1,), 0),
    "aten::addmm": (1, (2,), 0),
    "aten::linear": (0, (1,), -1),
    "opwright::linear": (0, (1,), -1),
    "opwright::grouped_matmul": (0, (1,), -1),
    "opwright::moe_experts": (0, (3,), -1),
    "opwright::compressor": (0, (1, 2), -1),
}
_COPIES = torch_private.TO_COPY_OP, "aten::clone"
_MULTIPLICATION = "aten::mul.Tensor"
_SHAPE_READERS = "aten::zeros_like", "aten::empty_like", "aten::new_zeros", "aten::new_empty"


@dataclass(eq=False)
class Link:
    """A producer, and the weights that its result is multiplied by.

    Attributes:
        scope: The name of the outermost module whose code has access to the result.
        consumer_weights: Views of those weights with the channels last, by their address.
        peak: Each channel's largest magnitude as the consumers got it.
        obstacle: Why the channels cannot be rescaled.
    """

    producer: Any
    scope: str
    consumer_weights: dict[int, Tensor] = field(default_factory=dict)
    peak: Any = 0.0
    obstacle: str | None = None

    @property
    def is_norm(self) -> bool:
        return not isinstance(self.producer, LINEAR)

    @property
    def producer_weights(self) -> list[Tensor]:
        """Views of the producer's weight and bias with the channels last."""
        weight = matrices_of(self.producer)[0]
        bias = torch_private.parameters_of(self.producer).get("bias")
        return [weight.movedim(0, -1), *([] if bias is None else [bias.detach()])]

    @property
    def channels(self) -> int:
        return len(matrices_of(self.producer)[0])

    def block(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle


def _is_producer(module: Any) -> bool:
    weight = torch_private.parameters_of(module).get("weight")
    if weight is None or not weight.is_floating_point():
        return False
    if isinstance(module, LINEAR):
        return is_plain(module) and "forward" not in vars(module)
    return weight.ndim == 1 and "norm" in type(module).__name__.lower()


def _scales_with_its_weights(norm: Any, args: Any, kwargs: Any, result: Tensor) -> bool:
    """Whether a factor on a channel's weight and bias is one on that channel of the result. It is
    not for Gemma's norms, which multiply by 1 + weight."""
    factors = 1 + torch.arange(len(norm.weight)) % 2

    def run_rescaled() -> Any:
        twin, own = copy.copy(norm), torch_private.parameters_of(norm)
        names = (name for name in ("weight", "bias") if own.get(name) is not None)
        rescaled = own | {name: own[name] * factors for name in names}
        vars(twin).update(torch_private.as_attributes(parameters=rescaled))
        return twin.forward(*args, **kwargs)

    return results_match(run_rescaled, lambda: result * factors)


def _has_channels_last(tensor: Tensor, channels: int) -> bool:
    """For a view of contiguous rows of `channels` numbers: whether it still is whole rows."""
    steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return (
        tensor.shape[-1:] == (channels,)
        and tensor.stride(-1) == 1
        and all(step % channels == 0 for step in (tensor.storage_offset(), *steps[:-1]))
    )


def _common_ancestor(first: str, second: str) -> str:
    return next(name for name in path_to_root(first) if name in path_to_root(second))


def _tensors_in(values: Any) -> Iterator[Tensor]:
    leaves = torch_private.tree_leaves(values)
    return (t for t in leaves if isinstance(t, Tensor) and t.layout == torch.strided and t.numel())


class _Trace(torch_private.TorchDispatchMode):
    """Identifies a result by its storage and a weight by its address, so views need no tracking."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.parameters = {p.data_ptr(): p.detach() for p in model.parameters() if p.numel()}
        self.casts: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()  # of parameters
        self.results: WeakKeyDictionary[Any, Link] = WeakKeyDictionary()
        self.running: Link | None = None  # the producer whose `forward` this is
        self.modules_run: set[torch.nn.Module] = set()
        self.is_paused = False
        # For each parameter: the producers that ran as it was used, and the links whose results it
        # multiplied. None stands for anything else.
        self.users: defaultdict[int, set[Link | None]] = defaultdict(set)
        self.inputs: defaultdict[int, set[Link | None]] = defaultdict(set)

    # ---- Hooks of modules ----

    def before_producer(self, link: Link, *_: Any) -> None:
        self.running = link

    def after_producer(self, link: Link, module: Any, args: Any, kwargs: Any, result: Any) -> None:
        self.running, self.is_paused = None, True
        if not isinstance(result, Tensor) or result.shape[-1:] != (link.channels,):
            link.block("the result does not have its channels last")
        elif link.is_norm and not _scales_with_its_weights(module, args, kwargs, result):
            link.block("the result is not proportional to the weight")
        elif result.numel():
            self._follow(result, link)
        self.is_paused = False

    def after_module(self, name: str, module: Any, args: Any, outputs: Any) -> None:
        self.modules_run.add(module)
        for link in filter(None, map(self._link_of, _tensors_in(outputs))):
            link.scope = _common_ancestor(link.scope, name.rpartition(".")[0])
            if not name or isinstance(module, PreTrainedModel):
                link.block("the result is an output of the model")

    # ---- Ops ----

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not self.is_paused and op.name() not in _SHAPE_READERS:
            self._record(op, args, list(_tensors_in((args, kwargs))), result)
        return result

    def _record(self, op: Any, args: Any, operands: list[Tensor], result: Any) -> None:
        name, others = op.name(), list(operands)
        if not operands:
            return
        first = operands[0]
        is_view = op.is_view or name == torch_private.UNSAFE_VIEW_OP
        if is_view and all(
            t.untyped_storage() is first.untyped_storage() for t in _tensors_in(result)
        ):
            # A part of a parameter has another address, so its later uses would go unseen.
            if not isinstance(result, Tensor) or result.numel() != first.numel():
                self._use_parameter(first, None)
            return
        if name in _COPIES and (parameter := self._parameter_of(first)) is not None:
            if result.is_floating_point() and result.stride() == parameter.stride():
                self.casts[result.untyped_storage()] = parameter
                return
        elif name in _PRODUCTS:
            accounted = self._record_product(args, *_PRODUCTS[name])
            others = _without(operands, accounted)
        elif name in (*_COPIES, _MULTIPLICATION):
            others = _without(operands, self._carry(operands, result))
        for tensor in others:
            self._use_parameter(tensor, None)
            if link := self._link_of(tensor):
                link.block(f"the result also goes to `{op.overloadpacket.__name__}`")

    def _record_product(
        self, args: Any, at: int, weights_at: tuple[int, ...], axis: int
    ) -> list[Tensor]:
        """Returns the operands that it has accounted for."""
        x, weights = args[at], [args[position] for position in weights_at]
        link, views = self._link_of(x), [self._parameter_of(weight) for weight in weights]
        if not link or any(view is None for view in views) or not x.numel():
            return []
        if not _has_channels_last(x, link.channels):
            return []
        link.peak = x.abs().reshape(-1, link.channels).amax(0).float().clamp(min=link.peak)
        for view in views:
            assert view is not None
            link.consumer_weights[view.data_ptr()] = view.movedim(axis, -1)
            self._use_parameter(view, link)
        return [x, *weights]

    def _carry(self, operands: list[Tensor], result: Tensor) -> list[Tensor]:
        """Through a copy or a multiplication. Returns the operand whose factors the result has."""
        for tensor in operands:
            link = self._link_of(tensor)
            if link and result.is_floating_point() and _has_channels_last(tensor, link.channels):
                self._follow(result, link)
                return [tensor]
        return []

    def _follow(self, result: Tensor, link: Link) -> None:
        storage = result.untyped_storage()
        if inner := self.results.get(storage):
            inner.block("the result is that of another norm too")
        if not result.is_contiguous() or result.nbytes != storage.nbytes():
            link.block("the result is not contiguous")
        self.results[storage] = link

    def _link_of(self, tensor: Tensor) -> Link | None:
        """Only while its channels may yet be rescaled."""
        link = self.results.get(tensor.untyped_storage())
        return link if link and not link.obstacle else None

    def _parameter_of(self, tensor: Tensor) -> Tensor | None:
        """For a view of a whole parameter or of its cast, that view of the parameter."""
        whole = self.casts.get(tensor.untyped_storage(), self.parameters.get(tensor.data_ptr()))
        if whole is None or whole.numel() != tensor.numel():
            return None
        return whole.as_strided(tensor.shape, tensor.stride())

    def _use_parameter(self, tensor: Tensor, link: Link | None) -> None:
        whole = self.casts.get(tensor.untyped_storage(), tensor)
        if (address := whole.data_ptr()) in self.parameters:
            self.users[address].add(self.running)
            self.inputs[address].add(link)


def _without(operands: list[Tensor], accounted: list[Tensor]) -> list[Tensor]:
    """Each is taken out once, so that `x * x` keeps an `x`."""
    rest = list(operands)
    for tensor in accounted:
        del rest[next(i for i, other in enumerate(rest) if other is tensor)]
    return rest


def _check_weights(model: torch.nn.Module, links: list[Link], trace: _Trace) -> None:
    """Blocks the links whose weights have other uses, and those beside an unused weight."""
    named = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p.numel()}
    holders = Counter(p.data_ptr() for p in named.values())
    unused = [name for name, p in named.items() if p.data_ptr() not in trace.users]
    int8 = {name: layer for name, layer in model.named_modules() if isinstance(layer, Quantized)}
    unused += [name for name, layer in int8.items() if layer not in trace.modules_run]
    beside_unused = {owner for name in unused for owner in path_to_root(name)}
    for link in links:
        producer_weights = [weight.data_ptr() for weight in link.producer_weights]
        if (
            any(holders[address] > 1 for address in (*producer_weights, *link.consumer_weights))
            or any(trace.users[address] - {link} for address in producer_weights)
            or any(trace.inputs[address] != {link} for address in link.consumer_weights)
        ):
            link.block("a weight that would change has another use")
        if link.scope in beside_unused:
            link.block("a layer that may read the result did not run on these inputs")


def find_links(model: torch.nn.Module, batches: Iterable[Batch]) -> list[Link]:
    """A link for each norm and linear layer that runs. It changes nothing."""
    links = [Link(module, name) for name, module in model.named_modules() if _is_producer(module)]
    trace = _Trace(model)
    with ExitStack() as hooks:
        # Innermost, so that what other hooks do is seen as a use.
        for link in links:
            before, after = (
                partial(trace.before_producer, link),
                partial(trace.after_producer, link),
            )
            hooks.enter_context(link.producer.register_forward_pre_hook(before))
            hooks.enter_context(
                link.producer.register_forward_hook(after, prepend=True, with_kwargs=True)
            )
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(trace.after_module, name)))
        for batch in batches:
            with trace:
                outputs = batch.run(model)
            for link in trace.results.values():  # in a cache, say, whose consumers we cannot see
                link.block("the result outlives the call")
            del outputs
    links = [link for link in links if link.producer_weights[0].data_ptr() in trace.users]
    _check_weights(model, links, trace)
    return links
