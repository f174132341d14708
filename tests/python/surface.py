"""The public surface as a set of facts, a line each. Run this file to record new ones.

Whatever may grow is spread over several lines, so that an addition only ever adds lines.
"""

import argparse
import dataclasses
import inspect
import re
import sys
import tempfile

import opwright as opw
from opwright import _cli
from opwright._schema import OPS
from support import BUILD, ROOT, run

SNAPSHOT = ROOT / "tests/surface.txt"
MODULES = "opwright", *(f"opwright.{name}" for name in ("distributed", "hf", "nn", "testing"))
ENVIRONMENT = re.compile(r'getenv\("(OPWRIGHT_\w+)"\)')


def _tidy(text):
    return " ".join(text.split())


def _type_of(declaration):
    return re.sub(r"\s*\b\w+$", "", declaration) if " " in declaration else declaration


def _public_text(include):
    text = "".join(path.read_text() for path in sorted(include.glob("opwright/*.h")))
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


def _functions(text):
    pattern = r"^(OPW_API|static inline|typedef) ([\w *]+?)\b(opw_\w+)\((.*?)\)\s*[;{]"
    for _, result, name, params in re.findall(pattern, text, re.DOTALL | re.MULTILINE):
        types = ", ".join(_type_of(_tidy(param)) for param in params.split(","))
        yield f"c {name}({types}) -> {result.strip()}"


def _layouts(text, include):
    """Offsets, sizes and constants, as the compiler sees them."""
    facts = []
    for body, name in re.findall(r"typedef (?:struct|union) \w+ \{(.*?)\} (\w+);", text, re.DOTALL):
        fields = [_tidy(field).removeprefix("OPW_FIELD ") for field in body.split(";")[:-1]]
        for field in fields:
            member = re.search(r"(\w+)(\[\w+\])?$", field)[1]
            facts.append((f"{name} {{{field}}} at", f"offsetof({name}, {member})"))
        if fields[0] != "size_t size" and not name.endswith("_info"):  # those may grow
            facts.append((f"{name} of size", f"sizeof({name})"))
    constants = re.findall(r"\b(OPW_\w+) =|#define (OPW_(?!VERSION)\w+) \d", text)
    facts += [(f"{a or b} =", a or b) for a, b in constants]
    lines = "".join(f'printf("c {label} %lld\\n", (long long){value});\n' for label, value in facts)
    with tempfile.TemporaryDirectory() as folder:
        source = f"#include <stdio.h>\n#include <opwright/opwright.h>\nint main(void) {{{lines}}}"
        run("cc", "-xc", "-", "-I", include, "-o", f"{folder}/print", input=source)
        return run(f"{folder}/print").stdout.splitlines()


def of_headers(include=ROOT / "include"):
    text = _public_text(include)
    return {*_functions(text), *_layouts(text, include)}


def _of_binaries():
    library = BUILD / "libopwright.so"
    symbols = run("nm", "-D", "--defined-only", "--format=just-symbols", library).stdout.split()
    yield from (f"symbol {name}" for name in symbols)
    yield "soname " + re.search(r"soname: \[(.*)\]", run("readelf", "-d", library).stdout)[1]
    for flag in re.findall(r"^  (--\w+)", run(BUILD / "opwright-bench", "--help").stdout, re.M):
        yield f"command opwright-bench {flag}"
    for path in ROOT.glob("src/*/*.c"):
        yield from (f"environment {name}" for name in ENVIRONMENT.findall(path.read_text()))


def _of_op(op):
    if op.legacy_name:
        yield f"op {op.name} is also {op.legacy_name}"
    for index, param in enumerate(op.outputs):
        yield f"op {op.name} output {index} is {param.name}"
    for param in op.inputs + op.outputs + op.attrs:
        name = f"op {op.name}.{param.name}"
        if param.optional:
            yield f"{name} = {param.default!r}"
        if param.legacy_name:
            yield f"{name} is also {param.legacy_name}"
        if not param.dtype_like:
            yield from (f"{name} takes {value}" for value in param.dtypes + param.choices)


def of_callable(name, function):
    params = inspect.signature(function).parameters.values()
    required = [p.name for p in params if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"python {name} needs ({', '.join(required)})"
    for index, param in enumerate(params):
        default = "" if param.default is param.empty else f" = {param.default!r}"
        if param.kind < param.KEYWORD_ONLY:
            yield f"python {name}({param.name}{default}) at {index}"
        if param.kind not in (param.POSITIONAL_ONLY, param.VAR_POSITIONAL):
            yield f"python {name}({param.name}{default}) by name"


def _of_class(name, cls):
    if dataclasses.is_dataclass(cls):
        yield from (f"python {name}.{field.name}" for field in dataclasses.fields(cls))
    if name.endswith("State"):  # only a layer's `new_state` makes one
        yield from (f"python {name}.{field}" for field in inspect.get_annotations(cls))
    else:
        yield from of_callable(name, cls)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("opwright")]
    for member, value in (item for base in ours for item in vars(base).items()):
        if isinstance(value, property) and not member.startswith("_"):
            yield f"python {name}.{member}"
        elif inspect.isroutine(value) and not member.startswith("_"):
            yield from of_callable(f"{name}.{member}", getattr(cls, member))


def _of_module(path):
    module = getattr(opw, path.partition(".")[2]) if "." in path else opw
    for member in module.__all__:
        name, value = f"{path}.{member}", getattr(module, member)
        if inspect.ismodule(value):
            yield from (f"python {name}.{op.name}" for op in OPS if hasattr(value, op.name))
        else:
            yield from (_of_class if inspect.isclass(value) else of_callable)(name, value)


def _of_parser(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, child in action.choices.items():
                yield from _of_parser(f"{name} {command}", child)
            continue
        for flag in action.option_strings or [action.dest]:
            yield f"command {name} {flag} = {action.default!r}"
            yield from (f"command {name} {flag} takes {value}" for value in action.choices or ())


def current():
    facts = {*of_headers(), *_of_binaries(), *_of_parser("opwright", _cli.make_parser())}
    facts.update(fact for op in OPS for fact in _of_op(op))
    facts.update(fact for path in MODULES for fact in _of_module(path))
    return facts


def recorded():
    return set(SNAPSHOT.read_text().splitlines()) if SNAPSHOT.exists() else set()


if __name__ == "__main__":
    facts = current()
    if broken := sorted(recorded() - facts):
        sys.exit("\n".join(["These no longer hold, so nothing was recorded:", *broken]))
    SNAPSHOT.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
