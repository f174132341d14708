"""Whole models through `generate`, beside llama.cpp and ONNX Runtime GenAI on the same weights."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from bench.llama_cpp import install
from bench.models import distance, growth, speed
from bench.models.subject import Subject
from bench.onnx_genai import install as onnx
from bench.selection import MODELS, OfModels
from bench.table import Cell, Table

_Rows = list[tuple[Cell, ...]]


def _filled(table: Table, rows: _Rows) -> Table:
    for row in rows:
        table.add(*row)
    return table


def _rates(speeds: speed.Speeds) -> Iterator[tuple[Cell, ...]]:
    decoding, prompt = map(speeds.tokens_a_second.get, (speed.DECODING_WORK, speed.PROMPT_WORK))
    if decoding and prompt:
        yield from ((form, decoding[form], prompt[form]) for form in decoding)


def _note_prompts(table: Table) -> None:
    rows = [
        row
        for row in table.rows
        if (row["scheme"], row["work"]) == ("w8a8", speed.PROMPT_WORK) and row["target"]
    ]
    if len(rows) == len(MODELS):
        mean = statistics.geometric_mean(float(row["ratio"]) for row in rows)
        table.note(f"prompts with w8a8: geometric mean {mean:.2f}, target 3.5")


def compare(part: OfModels) -> Iterator[Table]:
    title = f"Through `generate`, beside llama.cpp from llama-cpp-python {install.VERSION}"
    title += f" and ONNX Runtime GenAI {onnx.VERSION}"
    table = Table("models-speed", title, "model", *speed.COLUMNS)
    rates: _Rows = []
    sizes: _Rows = []
    targets: _Rows = []
    for key in part.models:
        subject = Subject(key, part)
        speeds, distances = speed.Speeds(subject), distance.Distances(subject)
        for row in speeds.rows():
            table.add(subject.label, *row)
        if {"accuracy", "calibration"} & set(part.rows):
            distances.measure()
        rates += [(subject.label, *row) for row in _rates(speeds)]
        sizes += [(subject.label, *row) for row in distances.rows()]
        targets += [(subject.label, *row) for row in distances.target_rows()]
    _note_prompts(table)
    yield table
    if rates:
        columns = "model", "form", speed.DECODING_WORK, speed.PROMPT_WORK
        yield _filled(Table("models-forms", "Tokens a second of each form", *columns), rates)
    if sizes:
        title = "Size, and distance from bfloat16 on news"
        yield _filled(Table("models-accuracy", title, "model", *distance.COLUMNS), sizes)
    if targets:
        title = "w4a8 beside Q4_K_M"
        yield _filled(Table("models-w4a8", title, "model", *distance.TARGET_COLUMNS), targets)
    if "memory" in part.rows:
        yield growth.measure(part)
