"""Autograd from the backward entry of each declaration.

torch.library.register_autograd would refuse an op with a cache, and drop forward-mode tangents
without a word, so this is an Autograd kernel of our own.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from opwright._torch import private
from opwright._torch.library import LIBRARY, TorchOp

# A gradient that does not exist is an op that raises when it runs. Raising at once would stop
# torch.compile, which traces the backward pass even if nobody will run it.
LIBRARY.define("_no_gradient(Tensor after, SymInt[] shape, ScalarType dtype, str why) -> Tensor")


def _raise(after: torch.Tensor, shape: list[int], dtype: torch.dtype, why: str) -> torch.Tensor:
    raise RuntimeError(why)


LIBRARY.impl("_no_gradient", _raise, "CompositeExplicitAutograd")
torch.library.register_fake(
    "opwright::_no_gradient",
    lambda after, shape, dtype, why: after.new_empty(shape, dtype=dtype),
    lib=LIBRARY,
)


class _Rule:
    """`backward` is None for an op without gradients."""

    def __init__(self, forward: TorchOp, backward: TorchOp | None) -> None:
        self.forward, self.backward = forward, backward
        takes = backward.op.inputs if backward else ()
        self.saved = [p.name for p in takes if not p.gradient_of and not p.shape_only]
        self.shape_only = [p.name for p in takes if p.shape_only]
        self.incoming = [p for p in takes if p.gradient_of]
        self.intermediates = [param.name for param in forward.op.outputs if param.intermediate]
        self.required = [p.name for p in forward.op.outputs if p.optional and p.name in self.saved]
        self.output_names = [param.name for param in forward.op.outputs]
        carriers = {param.gradient_of for param in self.incoming}
        self.constants = [name for name in self.output_names if backward and name not in carriers]

    def setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        op = self.forward.op
        values = self.forward.bind(tuple(inputs))
        outputs = output if isinstance(output, tuple) else (output,)
        values.update(zip(self.output_names, outputs, strict=True))
        ctx.mark_non_differentiable(*(values[n] for n in self.constants if values[n] is not None))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(values[name] for name in self.saved))
        ctx.attrs = {param.name: values[param.name] for param in op.attrs}
        ctx.shapes = {
            name: (value.shape, value.dtype)
            for name, value in values.items()
            if isinstance(value, torch.Tensor)
        }

    def _compute(
        self,
        backward: TorchOp,
        ctx: Any,
        grads: dict[str, Any],
        some: torch.Tensor,
        needed: list[str],
    ) -> dict[Any, Any]:
        def stand_in(name: Any) -> torch.Tensor | None:
            if name not in ctx.shapes:
                return None
            shape, dtype = ctx.shapes[name]
            return some.new_zeros((), dtype=dtype).expand(shape)

        arguments = {**ctx.attrs, **dict(zip(self.saved, ctx.saved_tensors, strict=True))}
        arguments.update((name, stand_in(name)) for name in self.shape_only)
        for param in self.incoming:
            grad = grads[str(param.gradient_of)]
            is_missing = grad is None and not param.optional
            arguments[param.name] = stand_in(param.gradient_of) if is_missing else grad
        targets = [param.gradient_of for param in backward.op.outputs]
        arguments["output_mask"] = [name in needed for name in targets]
        arguments["keep_layouts"] = True
        return dict(zip(targets, backward.call(arguments), strict=True))

    def explain(self, name: str) -> str:
        op = self.forward.op
        if op.is_gradient:
            return f"opwright.{op.name.removesuffix('_grad')} has no second derivative"
        return f"opwright.{op.name} has no gradient for `{name}`; detach it, or use torch.no_grad()"

    def differentiate(self, ctx: Any, *output_grads: torch.Tensor | None) -> tuple[Any, ...]:
        names = self.forward.names[: len(ctx.needs_input_grad)]
        some = next((grad for grad in output_grads if grad is not None), None)
        if some is None:
            return (None,) * len(names)
        needed = [name for name, needs in zip(names, ctx.needs_input_grad, strict=True) if needs]
        grads = dict(zip(self.output_names, output_grads, strict=True))
        if self.intermediates and torch.is_grad_enabled() and not set(needed) <= set(self.saved):
            # No edge would lead back to that input, so a second derivative would be silently zero.
            raise RuntimeError(f"opwright.{self.forward.op.name} has no second derivative")
        results = self._compute(self.backward, ctx, grads, some, needed) if self.backward else {}
        for name in needed:
            if name not in results:
                why = self.explain(name)
                results[name] = torch.ops.opwright._no_gradient(some, *ctx.shapes[name], why)
        return tuple(results.get(name) for name in names)


def _refuse_tangents(name: str, tensors: list[torch.Tensor]) -> None:
    if private.may_have_tangents() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError(f"opwright.{name} has no forward-mode derivative")


class _Overwritten(torch.autograd.Function):
    """Makes a backward pass through a tensor's new contents raise."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, why: str) -> torch.Tensor:
        ctx.why = why
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise RuntimeError(ctx.why)


def _end_history(rule: _Rule, name: str, tensor: torch.Tensor) -> None:
    """A step may write a state that has a history, as a prompt outside `no_grad` leaves it."""
    op = rule.forward.op
    if tensor.is_leaf or rule.backward or not op.outputs or torch.compiler.is_compiling():
        raise ValueError(f"{op.name}: `{name}` is written; it cannot need a gradient")
    _Overwritten.apply(tensor, rule.explain(name))


def register(defined: TorchOp, others: list[TorchOp]) -> None:
    op = defined.op
    rule = _Rule(defined, next((other for other in others if other.op.name == op.backward), None))

    def run(*values: Any) -> Any:
        with private.below_autograd():
            return defined.overload(*values)

    def forward(ctx: Any, *values: Any) -> Any:
        """With a setup_context of its own, `apply` would inspect this signature at each call."""
        output = run(*values)
        rule.setup_context(ctx, values, output)
        return output

    methods = {"forward": forward, "backward": rule.differentiate}
    function: Any = type(
        op.name, (torch.autograd.Function,), {name: staticmethod(f) for name, f in methods.items()}
    )

    def kernel(*values: Any) -> Any:
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        _refuse_tangents(op.name, tensors)
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return run(*values)
        if private.is_in_functorch(if_unknown=False):  # `apply` would raise too, less clearly
            raise NotImplementedError(
                f"opwright.{op.name} has no rule for torch.func.grad; use torch.autograd"
            )
        arguments = defined.bind(values)
        for param in op.inputs:
            if param.in_place and getattr(arguments[param.name], "requires_grad", False):
                _end_history(rule, param.name, arguments[param.name])
        if not op.outputs:  # so no backward pass would come by to say that a gradient is lost
            name = next(n for n, v in arguments.items() if getattr(v, "requires_grad", False))
            raise RuntimeError(rule.explain(name))
        mask = arguments.get("output_mask")
        if not (rule.required and mask):
            return function.apply(*values)
        # Only here is it certain that a gradient is needed, and with it the saved outputs.
        pairs = list(zip(op.outputs, mask, strict=True))
        arguments["output_mask"] = [wanted or p.name in rule.required for p, wanted in pairs]
        outputs = zip(function.apply(*arguments.values()), pairs, strict=True)
        return tuple(
            out if wanted or not param.optional else None for out, (param, wanted) in outputs
        )

    LIBRARY.impl(op.name, kernel, "Autograd")
