"""How the parts of a declaration are written in C, Python and prose. The templates call these."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Callable, Sequence

from codegen.schema import Argument, Attr, Keyword, Op, Tensor
from codegen.source import one_of

_C_TYPES = {
    "int": "int64_t ",
    "float": "double ",
    "bool": "bool ",
    "string": "const char *",
    "dtype": "opw_dtype ",
}
_VALUE_MEMBERS = {
    "int": "integer",
    "float": "real",
    "bool": "integer",
    "string": "string",
    "dtype": "dtype",
}
_ESCAPES = {ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\n", ord("?"): "\\?"}

# ---- C ----


def c_string(text: str | None, indent: int = 0) -> str:
    """A literal, in pieces of a line each if `indent` is given."""
    if text is None:
        return "NULL"
    pieces = text.splitlines(keepends=True) if indent else [text]
    return ("\n" + " " * indent).join(f'"{piece.translate(_ESCAPES)}"' for piece in pieces)


def c_strings(texts: list[str] | tuple[str, ...]) -> str:
    return f"(const char *const[]){{{', '.join([*map(c_string, texts), 'NULL'])}}}"


def c_comment(text: str) -> str:
    first, *rest = text.replace("*/", "* /").replace("/*", "/ *").splitlines()
    return "\n".join([f"/* {first}", *(f" * {line}".rstrip() for line in rest)]) + " */"


def c_real(number: float) -> str:
    return repr(float(number)) if math.isfinite(number) else f"{'-' * (number < 0)}HUGE_VAL"


def c_dtype(name: str) -> str:
    return f"OPW_{name.upper()}"


def c_type(attr: Attr) -> str:
    return _C_TYPES[attr.type]


def c_field(param: Tensor | Attr) -> str:
    if isinstance(param, Tensor):
        return f"const opw_tensor *{param.name}"
    prefix = "OPW_FIELD " if param.type in ("bool", "dtype") else ""
    return f"{prefix}{c_type(param)}{param.name}"


def c_default(attr: Attr) -> str:
    if attr.type == "dtype":
        return c_dtype(str(attr.default))
    if isinstance(attr.default, str):
        return c_string(attr.default)
    if isinstance(attr.default, float):
        return c_real(attr.default)
    return str(attr.default).lower()


def c_member(attr: Attr) -> str:
    return _VALUE_MEMBERS[attr.type]


def struct_order(op: Op) -> list[Tensor | Attr]:
    """Parameters of a later release come last, so that older programs keep their offsets."""
    return sorted(op.params, key=lambda param: param.since)


# ---- Python ----


def _py_value(value: object) -> str:
    if isinstance(value, float) and math.isinf(value):
        return f'float("{value}")'
    return json.dumps(value) if isinstance(value, str) else repr(value)


def py_default(param: Argument) -> str:
    if isinstance(param, Keyword) and param.kind == "pair":
        values = (_py_value(m.default) for m in param.members if isinstance(m, Attr))
        return f"({', '.join(values)})"
    if isinstance(param, Attr) and not param.takes_none:
        return _py_value(param.default)
    return "False" if isinstance(param, Keyword) and param.kind in ("flag", "alias") else "None"


def takes_out(op: Op) -> bool:
    return len(op.results) == 1


def takes_mask(op: Op) -> bool:
    return any(tensor.optional for tensor in op.results) and not op.has_flags


def saves_outputs(op: Op) -> bool:
    return len(op.results) < len(op.outputs)


def _parameters(
    op: Op, spell: Callable[[Argument], str], out: str, mask: str, saved: str
) -> list[str]:
    keywords = [
        *map(spell, op.keyword_only),
        *([out] if takes_out(op) else []),
        *([mask] if takes_mask(op) else []),
        *([saved] if saves_outputs(op) else []),
    ]
    return [*map(spell, op.positional), *(["*", *keywords] if keywords else [])]


def py_parameters(op: Op, wrap_dtype: str = "{}") -> list[str]:
    def spell(param: Argument) -> str:
        is_dtype = isinstance(param, Attr) and param.type == "dtype" and not param.takes_none
        default = (wrap_dtype if is_dtype else "{}").format(py_default(param))
        return f"{param.name}={default}" if param.optional else param.name

    return _parameters(op, spell, "out=None", "output_mask=None", "return_saved=False")


def py_typed_parameters(op: Op, tensor_type: str, saved: str) -> list[str]:
    def type_of(param: Argument) -> str:
        if isinstance(param, Keyword) and param.kind == "pair":
            return f"Sequence[{type_of(param.members[0])}]"
        if isinstance(param, Keyword) and param.kind in ("flag", "alias"):
            return "bool"
        if isinstance(param, Keyword) and param.kind in ("tuple", "ignored"):
            return f"Sequence[{tensor_type} | None] | None" if param.members else "object"
        if not isinstance(param, Attr):
            return tensor_type + " | None" * param.optional
        literal = f"Literal[{', '.join(map(json.dumps, param.choices))}]"
        kind = {"string": literal, "dtype": "_DType"}.get(param.type, param.type)
        return kind + " | None" * param.takes_none

    def spell(param: Argument) -> str:
        default = "..." if "(" in py_default(param) else py_default(param)
        return f"{param.name}: {type_of(param)}" + f" = {default}" * param.optional

    out, mask = f"out: {tensor_type} | None = None", "output_mask: Sequence[bool] | None = None"
    return _parameters(op, spell, out, mask, f"return_saved: {saved}")


def py_result_type(op: Op, kind: str) -> str:
    kinds = [f"{kind} | Any" if tensor.optional else kind for tensor in op.results]
    if not kinds:
        return "None"
    if op.has_flags:
        return f"{kind} | Any"
    return kinds[0] if takes_out(op) else f"tuple[{', '.join(kinds)}]"


def py_docstring(op: Op) -> str:
    def entries(params: Sequence[Argument]) -> list[str]:
        return [wrap(f"    {param.name}: {described(param)}", 94, 8) for param in params]

    lines = [op.doc, "", "Args:", *entries(op.positional + op.keyword_only)]
    if takes_out(op):
        lines.append("    out: Where to write the result, instead of a new array.")
    if takes_mask(op):
        lines.append(
            "    output_mask: A bool per result; one that is false is skipped and is None."
        )
    if saves_outputs(op):
        lines.append("    return_saved: Return all outputs, with those that the backward op needs.")
    if op.other_order:
        lines += ["", wrap(other_order(op), 94)]
    if op.outputs:
        lines += ["", "Returns:", *entries(op.outputs)]
    return "\n".join(lines).replace("\\", "\\\\").replace('"""', "'''")


def signature(op: Op) -> str:
    results = "".join(
        ("{} or None" if tensor.else_none else "[{}]" if tensor.when else "{}").format(
            ", " * bool(position) + tensor.name
        )
        for position, tensor in enumerate(op.results)
    )
    results = results if takes_out(op) else f"({results})"
    return f"{op.name}({', '.join(py_parameters(op))}) -> {results if op.results else None}"


# ---- Prose ----


def shape(tensor: Tensor) -> str:
    if tensor.shape_like:
        return f"like {tensor.shape_like.name}"
    if tensor.pattern is None:
        return "as described"
    return "[bytes]" if tensor.packed_only else pattern_text(tensor)


def pattern_text(tensor: Tensor) -> str:
    return f"[{', '.join(map(str, tensor.pattern or ()))}]"


def dtype(tensor: Tensor) -> str:
    if tensor.packed_only:
        return "uint8"
    return f"like {tensor.dtype_like.name}" if tensor.dtype_like else one_of(tensor.dtypes)


def allowed(attr: Attr) -> str:
    if attr.choices:
        return one_of(attr.choices)
    bounds = ((">=", attr.min), ("<=", attr.max))
    limits = " and ".join(f"{sign} {bound:.15g}" for sign, bound in bounds if math.isfinite(bound))
    return f"{attr.type} {limits}".strip()


def notes(param: Tensor | Attr) -> str:
    """The parameter's own text, then what its flags mean."""
    sentences = [" ".join(param.doc.split())]
    if isinstance(param, Tensor):
        packer = param.packed_by and param.packed_by.text()
        alias = param.may_alias and param.may_alias.name
        remarks = (
            (param.optional and not param.intermediate, "Optional."),
            (param.when, f"Python returns it with `{param.when and param.when.text()}`."),
            (param.else_none, "Else None takes its place."),
            (param.intermediate, "Optional; only the backward op needs it."),
            (param.in_place, "Updated in place."),
            (param.flat_like, "Python also takes it flat."),
            (param.shape_only, "Only its shape and dtype are used."),
            (packer, f"{'Must' if param.packed_only else 'May'} be the result of `{packer}`."),
            (alias, f"May be `{alias}` itself{', as in Python by default' * param.updates}."),
            (
                param.keyword,
                f"Python writes it to `{param.keyword and param.keyword.text()}`, if given.",
            ),
        )
        sentences += [remark for applies, remark in remarks if applies]
    elif param.pair:
        sentences.append(f"Python takes it in the pair `{param.pair.text()}`.")
    elif param.takes_none:
        sentences.append(f"Python's None is {_py_value(param.default)}.")
    return " ".join(sentences)


def described(param: Argument) -> str:
    """One line for a comment or docstring."""
    if isinstance(param, Keyword):
        return param.doc
    if isinstance(param, Attr):
        return f"{allowed(param)}. {notes(param)}"
    rules = (dtype(param), shape(param))
    return f"{rules[0] if rules[0] == rules[1] else ', shape '.join(rules)}. {notes(param)}"


def wrap(text: str, width: int, hanging: int = 0) -> str:
    return textwrap.fill(text, width, subsequent_indent=" " * hanging)


def other_order(op: Op) -> str:
    return f"Python also takes the order ({', '.join(param.name for param in op.other_order)})."


def summary(op: Op) -> str:
    return " ".join(op.doc.split("\n\n")[0].split())
