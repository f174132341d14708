"""python -m bench.summary: writes the figures of docs/performance.md and the README.

They and the chart come from the tables of docs/performance/, so the pages cannot disagree.
"""

from __future__ import annotations

import statistics
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from bench import publish
from bench.table import head, line
from opwright import _output

README, SUMMARY = Path("README.md"), Path("docs/performance.md")

_DECODING, _PROMPT = "decoding", "prompt of 512"
_PEER_FORMS = {"w8a8": ["Q8_0"], "w4a8": ["Q4_0", "Q4_K_M"]}


class _Ratios(NamedTuple):
    """A line of the summary: a column of a table, in the rows that have the cells of `where`."""

    what: str
    beside: str
    key: str
    column: str = "ratio"
    where: dict[str, str] | None = None


_MODELS = (
    *(
        _Ratios(
            f"{what}, {scheme}",
            "ONNX Runtime GenAI",
            "models-speed",
            where={"scheme": scheme, "work": work, "beside": "ORT"},
        )
        for scheme in _PEER_FORMS
        for what, work in (("Decoding", _DECODING), ("A prompt of 512", _PROMPT))
    ),
    _Ratios(
        "Decoding after 2,000 tokens, w8a8",
        "llama.cpp",
        "models-speed",
        where={"work": "after 2,000", "beside": "Q8_0"},
    ),
    _Ratios(
        "Decoding 8 sequences, w8a8",
        "llama.cpp",
        "models-speed",
        where={"work": "8 sequences", "beside": "Q8_0"},
    ),
    _Ratios(
        "Decoding in bfloat16",
        "llama.cpp",
        "models-speed",
        where={"work": "decoding in bf16", "beside": "bf16"},
    ),
    _Ratios(
        "Decoding in float32: Granite; Mamba-2 and DeepSeek-V4 (random weights)",
        "transformers",
        "families-float",
        "decoding ratio",
    ),
    _Ratios(
        "Sentence embeddings, w8a8, computing or skipping the padding",
        "ONNX Runtime",
        "embeddings",
        "to ONNX Runtime",
        {"runs as": "W8A8"},
    ),
    *(
        _Ratios(
            "A step of LoRA, w4a8",
            f"PEFT in {dtype}",
            "lora",
            f"speed over {dtype}",
            {"form": "w4a8"},
        )
        for dtype in ("bfloat16", "float32")
    ),
)
_OPS = (
    _Ratios("W8A8 products", "oneDNN", "w8a8-packed", "to oneDNN"),
    _Ratios("W8A8 products", "ONNX Runtime", "w8a8-packed", "to ONNX Runtime"),
    _Ratios("Products with low-bit weights", "ONNX Runtime", "low-bit", "to ONNX Runtime"),
    _Ratios("Attention on a prompt", "PyTorch", "attention-prompt"),
    _Ratios(
        "DeepSeek-V4's attention block in float32",
        "transformers",
        "deepseek-v4-block",
        where={"dtype": "f32"},
    ),
    _Ratios("DeepSeek-V4's compressor, forward", "PyTorch", "compressor-forward"),
    _Ratios("Mamba-2 and Mamba-3 scans", "PyTorch", "scans"),
    _Ratios("The delta rule", "compiled transformers", "delta-rule", "ratio to compiled"),
    _Ratios("Experts in bfloat16", "PyTorch", "moe-bfloat16"),
    _Ratios("Norms, routing and other small ops", "PyTorch", "small-ops"),
)


def _column(key: str, column: str, where: dict[str, str] | None = None) -> list[float]:
    """A cell matches with a suffix too, as "Q8_0, flash" matches "Q8_0"."""
    return [
        float(row[column].removesuffix("%"))
        for row in publish.rows(key)
        if row[column]
        and all(f"{row[name]}, ".startswith(f"{cell}, ") for name, cell in (where or {}).items())
    ]


def _span(values: Sequence[float], form: str) -> str:
    return " to ".join(dict.fromkeys(form.format(end(values)) for end in (min, max)))


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([*head(columns), *map(line, rows), "", ""])


def _sentence(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False) + "\n\n"


def _machines(keys: Iterable[str]) -> str:
    return f"Measured on {'; '.join(dict.fromkeys(map(publish.machine, keys)))}."


def _scheme(scheme: str) -> list[str]:
    forms = _PEER_FORMS[scheme]

    def speed(work: str) -> str:
        wanted = ({"scheme": scheme, "work": work, "beside": form} for form in forms)
        ratios = [ratio for where in wanted for ratio in _column("models-speed", "ratio", where)]
        return _span(ratios, "{:.1f}x")

    def divergence(form: str) -> str:
        rows = [row for row in publish.rows("models-accuracy") if row["form"] == form]
        return _span([float(row["KL"]) for row in rows], "{:.3f}")

    beside = forms[0] if len(forms) == 1 else f"the faster of {' and '.join(forms)}"
    theirs = "; ".join(f"{form}: {divergence(form)}" for form in forms)
    return [f"`{scheme}`", beside, speed(_DECODING), speed(_PROMPT), divergence(scheme), theirs]


def _headline() -> str:
    columns = (
        "scheme",
        "beside",
        _DECODING,
        _PROMPT,
        "KL divergence from bfloat16",
        "llama.cpp's KL",
    )
    return _table(columns, map(_scheme, _PEER_FORMS))


def _accuracy() -> str:
    rows = publish.rows("accuracy")
    # A model's first rows have the dtype in which it is published.
    dtypes = {row["model"]: row["dtype"] for row in reversed(rows)}
    rows = [row for row in rows if row["dtype"] == dtypes[row["model"]]]
    divergence = max(float(row["KL"]) for row in rows)
    perplexity = max(float(row["perplexity"].removesuffix("%")) for row in rows)
    return _sentence(
        f"With `w8a8` and no calibration, {len(dtypes)} language models stay within a KL divergence"
        f" of {divergence:.4f} and {perplexity:.1f}% in perplexity of the float model in its"
        " published dtype, on news, code and chat."
    )


def _ratios(lines: Iterable[_Ratios]) -> str:
    rows = []
    for what, beside, key, column, where in lines:
        if ratios := _column(key, column, where):
            link = f"[{what}]({publish.page_of(key).relative_to(SUMMARY.parent)})"
            figures = (f"{pick(ratios):.2f}" for pick in (min, statistics.median, max))
            rows.append([link, beside, *figures])
    return _table(("work", "beside", "lowest", "median", "highest"), rows)


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    measured = [it.key for it in (*_MODELS, *_OPS) if publish.rows(it.key)]
    places = {
        README: {"headline": _headline()},
        SUMMARY: {
            "machine": _machines(measured) + "\n",
            "headline": _headline(),
            "accuracy": _accuracy(),
            "ratios": _ratios((*_MODELS, *_OPS)),
        },
    }
    texts = {page: page.read_text("utf-8") for page in places}
    for page, contents in places.items():
        for mark, content in contents.items():
            texts[page] = publish.filled(texts[page], mark, content)
    return texts


def main() -> None:
    from bench import chart

    for page, text in pages().items():
        _output.write_text(page, text)
    chart.draw(chart.CHART)
    print(f"Wrote {SUMMARY}, {README} and {chart.CHART}")


if __name__ == "__main__":
    main()
