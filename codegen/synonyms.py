"""Reads the other ways in which Python takes an op's arguments: those of the library it follows."""

from __future__ import annotations

from codegen.keywords import new_keyword
from codegen.params import find
from codegen.schema import Keyword, Op, Tensor
from codegen.source import Value


def read_synonyms(op: Op, value: Value) -> None:
    flags = {keyword.name: keyword for keyword in op.keywords if keyword.kind == "flag"}
    optional = [tensor for tensor in op.inputs if tensor.optional]
    for name, meaning in value.pairs():
        if not meaning.is_list:
            flag = flags[meaning.choice(flags, "a flag")]
            keyword = new_keyword(op, name, "alias", f"Another name for `{flag.name}`.", [])
            keyword.alias_of = flag
        elif members := [find(i, optional, "an optional input") for i in meaning.unique_items()]:
            doc = f"The tuple ({', '.join(member.name for member in members)})."
            keyword = new_keyword(op, name, "tuple", doc, members)
        else:
            keyword = new_keyword(op, name, "ignored", "Has no effect.", [])
        op.keywords.append(keyword)


def read_flat(op: Op, value: Value) -> None:
    for name, model in value.pairs():
        tensor = find(name, [t for t in op.inputs if t.pattern], "an input with a pattern")
        models = [t for t in op.inputs if not t.optional and _ends_with(t, tensor)]
        tensor.flat_like = find(model, models, f"a required input that ends like `{tensor.name}`")


def _ends_with(model: Tensor, tensor: Tensor) -> bool:
    pattern = tensor.pattern or ()
    return model is not tensor and (model.pattern or ())[-len(pattern) :] == pattern


def read_other_order(op: Op, value: Value) -> None:
    """A call is told apart by a required keyword-only argument, which only one order can name."""
    items = value.unique_items()
    op.other_order = [find(item, op.arguments, "an input or attribute") for item in items]
    pairs = zip(op.other_order, op.positional, strict=False)
    first = next((other for other, usual in pairs if other is not usual), None)
    if first is None or isinstance(first, Keyword) or first.optional or first in op.positional:
        value.fail("the first name that differs from `signature` must be required and keyword-only")
