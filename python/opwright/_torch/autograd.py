"""Autograd from the backward entry of each declaration."""

from __future__ import annotations

from typing import Any

import torch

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
        self.output_names = [param.name for param in forward.op.outputs]

    def setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        op = self.forward.op
        values = self.forward.bind(tuple(inputs))
        outputs = output if isinstance(output, tuple) else (output,)
        values.update(zip(self.output_names, outputs, strict=True))
        intermediates = [values[param.name] for param in op.outputs if param.intermediate]
        ctx.mark_non_differentiable(*(tensor for tensor in intermediates if tensor is not None))
        for name in self.saved:
            if name in self.output_names and values[name] is None:
                raise ValueError(f"{op.name}: autograd needs `{name}`, but `output_mask` omits it")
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

    def _explain(self, name: str) -> str:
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
        results = self._compute(self.backward, ctx, grads, some, needed) if self.backward else {}
        for name in needed:
            if name not in results:
                why = self._explain(name)
                results[name] = torch.ops.opwright._no_gradient(some, *ctx.shapes[name], why)
        return tuple(results.get(name) for name in names)


def _register_mutating(rule: _Rule) -> None:
    """torch.library gives no autograd to an op that mutates. Here the mutated input is a cache,
    which has no gradient and is not saved, so a plain autograd function is right."""
    defined = rule.forward
    caches = [param.name for param in defined.op.inputs if param.in_place]

    def run(*values: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return defined.overload(*values)

    class Function(torch.autograd.Function):
        forward = staticmethod(run)
        setup_context = staticmethod(rule.setup_context)
        backward = staticmethod(rule.differentiate)

    def kernel(*values: Any) -> Any:
        wanting = [n for n, v in defined.bind(values).items() if getattr(v, "requires_grad", False)]
        if not (wanting and torch.is_grad_enabled()):
            return run(*values)
        for name in set(wanting) & set(caches):
            raise ValueError(
                f"{defined.op.name}: `{name}` is written, so it cannot require a gradient"
            )
        return Function.apply(*values)

    LIBRARY.impl(defined.op.name, kernel, "Autograd")


def register(defined: TorchOp, others: list[TorchOp]) -> None:
    rule = _Rule(defined, next((o for o in others if o.op.name == defined.op.backward), None))
    if any(param.in_place for param in defined.op.inputs):
        _register_mutating(rule)
    else:
        torch.library.register_autograd(
            defined.overload, rule.differentiate, setup_context=rule.setup_context, lib=LIBRARY
        )
