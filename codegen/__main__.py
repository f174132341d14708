"""python -m codegen [--check] [--root DIR]"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from codegen.parse import read_families
from codegen.render import MARK, PLACES, render
from codegen.source import SchemaError


def _read(path: Path) -> str | None:
    return path.read_text("utf-8") if path.exists() else None


def _changes(root: Path) -> dict[Path, str | None]:
    """The new text of each stale file; None for one whose op or family is gone."""
    wanted: dict[Path, str | None] = {
        path.relative_to(root): None
        for place in PLACES
        for path in root.glob(place)
        if MARK in path.read_text("utf-8").partition("\n")[0]
    }
    wanted.update(render(read_families(root)))
    return {path: text for path, text in sorted(wanted.items()) if text != _read(root / path)}


def _apply(path: Path, text: str | None) -> None:
    if text is None:
        path.unlink()
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".new")
    draft.write_text(text, "utf-8")
    draft.replace(path)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m codegen", description="Generates the glue of each declared op."
    )
    parser.add_argument("--check", action="store_true", help="write nothing; fail on a stale file")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1], help="the project")
    options = parser.parse_args(argv)
    if not (options.root / "src/ops").is_dir():
        parser.error(f"{options.root} has no src/ops")
    try:
        changes = _changes(options.root)
    except SchemaError as error:
        print(error, file=sys.stderr)
        return 1
    for path, text in changes.items():
        if options.check:
            print(f"{path} is stale; run `make generate`", file=sys.stderr)
        else:
            _apply(options.root / path, text)
            print(f"{'removed' if text is None else 'wrote'} {path}")
    return int(options.check and bool(changes))


if __name__ == "__main__":
    sys.exit(main())
