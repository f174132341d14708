"""The body of an op's Python function."""

from __future__ import annotations

from collections.abc import Iterator

from codegen import spelling
from codegen.schema import Op, Tensor


def _flag(tensor: Tensor) -> str:
    return tensor.when.text() if tensor.when else "True"


def _out(op: Op) -> str:
    if not spelling.takes_out(op):
        return "None"
    result = op.results[0]
    if result.keyword:
        name = result.keyword.text()
        return f'_host.either("{op.name}", "{name}", {name}, out)'
    if result.updates and result.may_alias:
        return f"{result.may_alias.name} if out is None else out"
    return "out"


def _mask(op: Op) -> str:
    def wanted(tensor: Tensor) -> str:
        return _flag(tensor) + (
            f" or {tensor.keyword.text()} is not None" if tensor.keyword else ""
        )

    mask = "output_mask" if spelling.takes_mask(op) else "None"
    if op.has_flags:
        mask = f"[{', '.join(map(wanted, op.results))}]"
    return "_host.ALL if return_saved else " * spelling.saves_outputs(op) + mask


def _synonyms(op: Op) -> Iterator[str]:
    for keyword in op.keywords:
        if keyword.alias_of:
            yield f"{keyword.alias_of.name} = {keyword.alias_of.name} or {keyword.name}"
        elif keyword.kind == "tuple":
            members = ", ".join(member.name for member in keyword.members)
            yield f"if {keyword.name} is not None:"
            yield f"    {members} = _host.members("
            yield f'        "{op.name}", "{keyword.name}", {keyword.name}, {members}'
            yield "    )"
    for tensor in op.inputs:
        if tensor.flat_like:
            given = f"{tensor.name}, {tensor.flat_like.name}, {len(tensor.pattern or ())}"
            yield f"{tensor.name} = _host.unflattened({given})"


def py_body(op: Op, runner: str, index: int) -> list[str]:
    """The lines that hand the arguments to `runner`, and its results back."""
    lines = [*_synonyms(op)]
    for pair in (keyword for keyword in op.keywords if keyword.kind == "pair"):
        members = ", ".join(member.name for member in pair.members)
        lines.append(f'{members} = _host.pair("{op.name}", "{pair.name}", {pair.name})')
    values = ", ".join([str(index), *(p.name for p in op.inputs + op.attrs), _out(op), _mask(op)])
    if not op.has_flags:
        return [*lines, f"return {runner}(", f"    {values}", ")"]
    places = {
        position: f'"{op.name}", "{name}", {name}'
        for position, tensor in enumerate(op.results)
        if (name := tensor.keyword and tensor.keyword.text())
    }
    lines += [f"_host.check_place({place})" for place in places.values()]
    lines += [f"results = {runner}(", f"    {values}", ")"]
    lines += ["if return_saved:", "    return results"] * spelling.saves_outputs(op)
    lines += [f"results = _host.place({place}, results, {at})" for at, place in places.items()]
    kept = ("True" if tensor.else_none else _flag(tensor) for tensor in op.results)
    return [*lines, f"return _host.asked_for(results, {', '.join(kept)})"]
