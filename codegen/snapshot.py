"""Keeps the signatures that programs have been written against.

Each family's signatures.txt lists the fields of each op's C struct, and its Python
parameters with their defaults. A line may grow at its end, and never change otherwise.
"""

from __future__ import annotations

from pathlib import Path

from codegen import spelling
from codegen.schema import Family, Op
from codegen.source import SchemaError

_HEAD = "# Kept by `make generate`. A line may only grow; see docs/adding-an-op.md."


def _lines(op: Op) -> dict[str, list[str]]:
    defaults = {p.name: f"={spelling.py_default(p)}" * p.optional for p in op.arguments}
    return {
        f"{op.name} struct": [param.name for param in spelling.struct_order(op)],
        f"{op.name} positional": [param.name + defaults[param.name] for param in op.positional],
        f"{op.name} keywords": [param.name + defaults[param.name] for param in op.keyword_only],
    }


def updated(root: Path, family: Family) -> tuple[Path, str]:
    """The path and the new text of a family's snapshot. Fails if the old one would be broken."""
    path = Path(f"src/ops/{family.name}/signatures.txt")
    current = {key: (op, words) for op in family.ops for key, words in _lines(op).items()}
    kept = (root / path).read_text("utf-8").splitlines() if (root / path).exists() else []
    for number, line in enumerate(kept, 1):
        key, _, old = line.partition(": ")
        if line.startswith("#") or not old:
            continue
        if key not in current:
            raise SchemaError(f"{path}:{number}: the op `{key.split()[0]}` is no longer declared")
        op, words = current[key]
        if not f"{' '.join(words)} ".startswith(f"{old} "):
            op.source.fail(f"this changes {path}:{number} from `{old}` to `{' '.join(words)}`")
    lines = [f"{key}: {' '.join(words)}" for key, (_, words) in current.items() if words]
    return path, "\n".join([_HEAD, *lines, ""])
