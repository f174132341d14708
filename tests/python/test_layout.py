"""The rules of docs/architecture.md for which source may use which."""

import graphlib
import re

from support import ROOT

SRC = ROOT / "src"
# From the bottom up. The folders of one layer may not use each other.
LAYERS = "base", "machine", "core sequence simd", "generated", "cuda reference", "gemm", "ops"
HEIGHT = {folder: height for height, layer in enumerate(LAYERS) for folder in layer.split()}
SOURCES = [path.relative_to(SRC) for path in SRC.rglob("*.[ch]*")]
OP_FOLDERS = {path.parent.relative_to(SRC) for path in SRC.rglob("ops.yaml")}


def includes_of(source):
    for name in re.findall(r'^#include "(.*)"', (SRC / source).read_text(), re.MULTILINE):
        beside = source.parent / name
        yield beside if (SRC / beside).exists() else type(source)(name)


INCLUDES = [
    (source, header) for source in SOURCES for header in includes_of(source) if header in SOURCES
]


def test_includes_point_down():
    def is_allowed(upper, lower):
        return upper == lower or HEIGHT[upper] > HEIGHT[lower]

    assert [(a, b) for a, b in INCLUDES if not is_allowed(a.parts[0], b.parts[0])] == []


def test_an_op_folder_uses_only_its_own_files_and_its_parents():
    def is_allowed(source, header):
        folder = header.parent.parent if header.parent.name == "cuda" else header.parent
        return header.parts[0] != "ops" or source.is_relative_to(folder)

    assert [pair for pair in INCLUDES if not is_allowed(*pair)] == []


def test_the_files_of_the_core_form_no_circle():
    uses = graphlib.TopologicalSorter()
    for source, header in INCLUDES:
        if source.parts[0] == header.parts[0] == "core" and source.stem != header.stem:
            uses.add(source.stem, header.stem)
    order = list(uses.static_order())
    steps = ["check", "plan", "bind", "launch"]
    assert [name for name in order if name in steps] == steps


def test_op_folders_have_the_same_files():
    names = "plan.c", "reference.c"
    assert [f / n for f in OP_FOLDERS for n in names if f / n not in SOURCES] == []


def test_only_planners_read_the_tuning_table():
    readers = {path for path in SOURCES if re.search("ow_tuning|uarch", (SRC / path).read_text())}
    assert readers
    assert [
        path for path in readers if path.parts[0] != "machine" and "plan" not in path.stem
    ] == []
