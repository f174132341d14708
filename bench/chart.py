"""The README's chart, from the tables of docs/performance/."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench import publish
from opwright import _output

CHART = Path("docs/speed.svg")

_OURS, _LLAMA_CPP, _ONNX, _PLAIN = "#0b62c4", "#e9a23b", "#8f6bb8", "#a6adb5"
_INK, _FAINT = "#1f2328", "#59636e"


class _Bar(NamedTuple):
    form: str  # as the tables call it
    label: str
    colour: str
    group: int  # 4 bits, 8 bits or floats


_BARS = (
    _Bar("w4a8", "Opwright w4a8", _OURS, 0),
    _Bar("Q4_K_M", "llama.cpp Q4_K_M", _LLAMA_CPP, 0),
    _Bar("Q4_0", "llama.cpp Q4_0", _LLAMA_CPP, 0),
    _Bar("ORT, k_quant", "ORT GenAI k_quant", _ONNX, 0),
    _Bar("ORT, int4", "ORT GenAI int4", _ONNX, 0),
    _Bar("w8a8", "Opwright w8a8", _OURS, 1),
    _Bar("Q8_0", "llama.cpp Q8_0", _LLAMA_CPP, 1),
    _Bar("ORT, int8", "ORT GenAI int8", _ONNX, 1),
    _Bar("transformers", "transformers", _PLAIN, 2),
)
_PANELS = {  # by the tables' columns
    "decoding": ("Decoding", "tokens/s, more is better"),
    "prompt of 512": ("Prompt of 512", "tokens/s, more is better"),
    "MB": ("Size", "MB, less is better"),
    "KL": ("KL from bfloat16", "less is better"),
}

Figures = dict[str, dict[str, dict[str, str]]]  # by model, form and column


def _bars(forms: dict[str, dict[str, str]]) -> list[_Bar]:
    """ONNX Runtime GenAI's are left out for a model that it cannot convert."""
    return [bar for bar in _BARS if bar.colour != _ONNX or bar.form in forms]


def _places(bars: list[_Bar]) -> list[float]:
    return [index + 0.3 * bar.group for index, bar in enumerate(bars)]


def _figures() -> Figures:
    figures: Figures = {}
    for row in publish.rows("models-forms") + publish.rows("models-accuracy"):
        figures.setdefault(row["model"], {}).setdefault(row["form"], {}).update(row)
    for model, forms in figures.items():
        if missing := [it.form for it in _bars(forms) if "decoding" not in forms.get(it.form, ())]:
            raise LookupError(f"{publish.FOLDER} has no speed of {missing[0]} on {model}")
        forms["transformers"] |= {"MB": forms["llama.cpp's bf16"]["MB"], "KL": "0"}
    return figures


def _panel(axes: Axes, bars: list[_Bar], values: list[float]) -> None:
    places, colours = _places(bars), [bar.colour for bar in bars]
    drawn = axes.barh(places, values, 0.8, color=colours)
    texts = [
        f"{value:.0f}" if value >= 100 else f"{value:.{3 if value >= 1 else 2}g}"
        for value in values
    ]
    for label, colour in zip(axes.bar_label(drawn, texts, padding=3), colours, strict=True):
        label.set_fontweight("bold" if colour == _OURS else "normal")
    axes.set(xlim=(0, 1.45 * max(values)), ylim=(places[-1] + 0.6, -0.6), xticks=[], yticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(_PLAIN)


def _figure(figures: Figures, machine: str) -> Figure:
    """Laid out in inches, with no help from font metrics, since the reader's fonts differ."""
    width, names, head, gap, foot = 8.4, 1.55, 0.8, 0.32, 0.35
    blocks = {model: 0.17 * (_places(_bars(forms))[-1] + 1.2) for model, forms in figures.items()}
    height = head + sum(block + gap for block in blocks.values()) - gap + foot
    figure = Figure((width, height), facecolor="white")  # so that it reads on a dark page too
    step = (width - names) / len(_PANELS)

    def write(x: float, y: float, text: str, **style: Any) -> None:
        figure.text(x / width, 1 - y / height, text, **style)

    for column, (title, unit) in enumerate(_PANELS.values()):
        write(names + column * step, 0.27, title, size=10.5, weight="bold")
        write(names + column * step, 0.44, unit, size=8.5, color=_FAINT)
    top = head
    for model, forms in reversed(figures.items()):  # the largest first
        block, bars = blocks[model], _bars(forms)
        write(0.15, top - 0.07, model.rpartition("-")[0], size=10, weight="bold")
        for column, name in enumerate(_PANELS):
            left, bottom = (names + column * step) / width, 1 - (top + block) / height
            axes = figure.add_axes((left, bottom, step / width, block / height))
            _panel(axes, bars, [float(forms[bar.form][name]) for bar in bars])
            if column == 0:
                axes.set_yticks(_places(bars), [bar.label for bar in bars])
                axes.tick_params(left=False, labelcolor=_INK)
        top += block + gap
    note = (
        f"{machine.replace('`', '')}. No calibration. transformers runs in its faster float dtype."
    )
    write(0.15, height - 0.12, note, size=8.5, color=_FAINT)
    return figure


def draw(path: Path) -> None:
    style: Any = {
        "svg.fonttype": "none",
        "svg.hashsalt": "opwright",
        "font.size": 9,
        "text.color": _INK,
    }
    with mpl.rc_context(style), _output.new_file(path) as new:
        figure = _figure(_figures(), publish.machine("models-forms"))
        figure.savefig(new, format="svg", metadata={"Date": None, "Creator": None})
