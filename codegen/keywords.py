"""Reads the parameters that only Python has: pairs, flags that ask for a result, and places."""

from __future__ import annotations

from collections.abc import Sequence

from codegen.params import new_name
from codegen.schema import Attr, Keyword, Op, Tensor
from codegen.source import Value


def read_keywords(op: Op) -> None:
    for attr in op.attrs:
        if attr.pair:
            _join_pair(op, attr, attr.pair)
    for pair in op.keywords:
        if len(pair.members) != 2:
            pair.source.fail(f"the pair `{pair.name}` needs two attributes")
    for tensor in op.outputs:
        if tensor.when:
            doc = f"Return `{tensor.name}` too."
            op.keywords.append(_join_flag(op, tensor, tensor.when, doc))
    op.keywords = list(dict.fromkeys(op.keywords))
    _check_flagged(op)
    for tensor in op.outputs:
        if tensor.keyword:
            if not tensor.when and op.results != [tensor]:
                tensor.keyword.fail("`keyword` needs `when`, or the op's only result")
            doc = f"Where to write `{tensor.name}`."
            op.keywords.append(new_keyword(op, tensor.keyword, "place", doc, [tensor]))
        if tensor.updates and op.results != [tensor]:
            tensor.source.fail("`updates` needs the op's only result")


def new_keyword(
    op: Op, name: Value, kind: str, doc: str, members: Sequence[Tensor | Attr]
) -> Keyword:
    """A place may have the name of its output."""
    is_shared = kind == "place" and name.text() == members[0].name
    text = name.text() if is_shared else new_name(op, name)
    if any(keyword.name == text for keyword in op.keywords):
        name.fail(f"duplicate `{text}`")
    since = max((member.since for member in members), default=1)
    return Keyword(name=text, source=name, doc=doc, kind=kind, members=[*members], since=since)


def _existing(op: Op, name: Value, kind: str) -> Keyword | None:
    return next((k for k in op.keywords if (k.name, k.kind) == (name.text(), kind)), None)


def _join_pair(op: Op, attr: Attr, name: Value) -> None:
    if not attr.optional:
        name.fail(f"`{attr.name}` is in a pair, so it needs a default")
    if pair := _existing(op, name, "pair"):
        first = pair.members[-1]
        if op.attrs[op.attrs.index(attr) - 1] is not first:
            name.fail(f"`{attr.name}` must follow `{first.name}`")
        pair.doc = f"({first.name}, {attr.name}). {first.doc} {attr.doc}"
        pair.members.append(attr)
    else:
        op.keywords.append(new_keyword(op, name, "pair", "", [attr]))


def _join_flag(op: Op, tensor: Tensor, name: Value, doc: str) -> Keyword:
    flag = _existing(op, name, "flag")
    if not flag:
        return new_keyword(op, name, "flag", doc, [tensor])
    flag.members.append(tensor)
    flag.doc = f"Return {', '.join(f'`{member.name}`' for member in flag.members)} too."
    return flag


def _check_flagged(op: Op) -> None:
    """Flags take the place of the output mask."""
    for tensor in op.results:
        if op.has_flags and tensor.optional and not tensor.when:
            tensor.source.fail(
                f"other results have `when`, so the optional `{tensor.name}` needs it"
            )
