"""Names that must work in C, C++ and Python alike."""

from __future__ import annotations

import keyword
import re

from codegen.source import Value

_C_WORDS = """
    alignas alignof asm auto bool case catch char complex const default delete do double enum errno
    explicit export extern float friend goto inline int linux long namespace new operator private
    protected public register restrict short signed sizeof static struct switch template this throw
    typedef typename union unix unsigned using virtual void volatile
    INFINITY NAN NULL bitand bitor compl concept constexpr decltype false mutable noexcept nullptr
    requires true typeid typeof xor
"""
_RESERVED = {*_C_WORDS.split(), *keyword.kwlist}

# Fields of every argument struct, and keywords of the Python functions.
RESERVED_PARAMS = {"size", "threads", "output_mask", "return_saved"}

# opw_<name>, ow_<name> or opwright.<name> means something else.
RESERVED_OPS = {
    *("arg", "call", "device", "dtype", "exec", "hf", "isa", "kind", "nn", "op", "plan"),
    *("abs", "args", "cpu", "dim", "get", "max", "min", "param", "read", "set", "text", "write"),
    *("batch", "cache", "fail", "matrix", "now", "parallel", "team", "tier", "tokens", "work"),
    *("distributed", "get_num_threads", "last_error", "packed_size", "set_num_threads"),
    *("reference", "shape", "status", "tensor", "testing", "value", "version", "view"),
}

# Each op owns opw_<op>_<suffix>.
SUFFIXES = ("args", "defaults", "infer", "op", "operands", "plan", "reference", "run")


def identifier(value: Value, reserved: set[str] | None = None) -> str:
    name = value.text()
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        value.fail(f"`{name}` is no identifier")
    if name in _RESERVED or name in (reserved or ()):
        value.fail(f"`{name}` is a reserved word")
    return name


def op_name(value: Value) -> str:
    name = identifier(value, RESERVED_OPS)
    if name != name.lower():
        value.fail(f"the op name `{name}` must be in lower case")
    return name
