"""`opwright sweep`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from opwright import _output
from opwright._printable import printable
from opwright.testing import _user_code
from opwright.testing._commands import naming, needing_the_extra, overrides_of
from opwright.testing._sweep import api, results, text
from opwright.testing._sweep.case import Words
from opwright.testing._sweep.device import Device
from opwright.testing._sweep.port import Port
from opwright.testing._sweep.progress import progress_bar
from opwright.testing._sweep.results import Findings, Run
from opwright.testing._sweep.subjects import Subject
from opwright.testing._sweep.suite import Choices, Suite

_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_UNITS = {"peak": r"(?:fl)?ops?(?:/s)?", "bandwidth": r"b(?:ytes?)?(?:/s|ps)?"}
_EXAMPLES = {"peak": "989TOP/s", "bandwidth": "3.35TB/s"}
_STATUS = {"pass": 0, "FAIL": 1, "not judged": 2}
_MOST_JSON_BYTES = 1 << 28


def _rate(option: str, given: str) -> float:
    pattern = rf"(\d+\.?\d*(?:e\+?\d\d?)?) *(?:([kmgtp])(i?))?(?:{_UNITS[option]})?"
    if found := re.fullmatch(pattern, given.strip(), re.IGNORECASE | re.ASCII):
        factor = _PREFIXES[(found[2] or "").lower()]
        rate = float(found[1]) * (1024 ** round(math.log(factor, 1000)) if found[3] else factor)
        if results.LEAST_RATE <= rate < math.inf:
            return rate
    raise ValueError(f"--{option} takes a rate such as {_EXAMPLES[option]}, got {given!r}")


def _for_each(option: str, values: list[str], count: int) -> list[str | None]:
    """One value serves all ports. Otherwise each has its own, in their order."""
    if len(values) not in (0, 1, count):
        raise ValueError(f"--{option} is given {len(values)} times, for {count} ports")
    return [*values] if len(values) == count else [values[0] if values else None] * count


def _label(runs: list[Run], options: argparse.Namespace) -> None:
    if len(options.name) not in (0, len(runs)):
        raise ValueError(f"--name is given {len(options.name)} times, for {len(runs)} ports")
    for run, name in zip(runs, options.name, strict=False):
        run.name = name.strip() or run.name
    results.name_apart(runs)
    for option in "peak", "bandwidth":
        given = [word.rpartition("=") for word in vars(options)[option]]
        unnamed = _for_each(option, [rate for name, _, rate in given if not name], len(runs))
        named = {name.strip(): rate for name, _, rate in given if name}
        for name in named.keys() - {run.name for run in runs}:
            raise ValueError(
                f"--{option} names {name!r}; the ports are {', '.join(run.name for run in runs)}"
            )
        for run, common in zip(runs, unnamed, strict=True):
            if (rate := named.get(run.name, common)) is not None:
                setattr(run, option, _rate(option, rate))


def _named_files(words: list[str]) -> list[tuple[str, Path]]:
    """Each is FILE or NAME=FILE."""
    parts = [("", "", word) if Path(word).exists() else word.partition("=") for word in words]
    return [
        (name, Path(file)) if equals or not name else ("", Path(name))
        for name, equals, file in parts
    ]


def _join(options: argparse.Namespace) -> Findings:
    if options.words or options.port or options.golden or options.inputs:
        raise ValueError("--join takes only the JSON files of sweeps, and no op or port")
    parts = []
    for name, path in _named_files(options.join):
        with naming(str(path)):
            if not path.is_file() or path.stat().st_size > _MOST_JSON_BYTES:
                raise ValueError(
                    "it is not the JSON of `opwright sweep`" if path.exists() else "no such file"
                )
            parts.append(results.from_json(path.read_bytes()))
        ports = [run for run in parts[-1].runs if not run.is_peer]
        for run in ports if name else ():
            run.name = name if len(ports) == 1 else f"{name} {run.name}"
    whole = results.joined(parts)
    _label(whole.runs, options)
    return whole


def _subject_and_words(options: argparse.Namespace) -> tuple[Subject, list[str]]:
    """The first word is the op, unless --golden gives it. It may be MODULE:FUNCTION itself."""
    words = [*options.words, *options.attr]
    if not (options.golden or options.words) or not (options.port or options.list):
        raise ValueError("give an op and --port MODULE:FUNCTION, or --join FILE...")
    name = options.golden or words.pop(0)
    op = _user_code.find(name) if options.golden or ":" in name else name
    return api.subject_of(op, _user_code.find(options.inputs) if options.inputs else None), words


def _suite(options: argparse.Namespace) -> Suite:
    subject, words = _subject_and_words(options)
    dtypes, layouts = api.listed(options.dtype), api.listed(options.layout)
    choices = Choices(
        Words.of(words),
        dtypes,
        layouts,
        not options.forward_only,
        options.edges,
        options.timing,
        options.seed,
    )
    return Suite(subject, choices)


def _run(options: argparse.Namespace) -> Findings:
    functions = [_user_code.find(name) for name in options.port]  # they may register a device
    devices = map(Device, _for_each("device", options.device, len(functions)))
    ports = [
        (Port(function, device), Run(api.short_name(name), name, device.describe()))
        for name, function, device in zip(options.port, functions, devices, strict=True)
    ]
    _label([run for _, run in ports], options)
    overrides, suite = overrides_of(options), _suite(options)
    runner = api.runner_of(suite, ports, overrides, options.save)
    try:
        with progress_bar(suite.subject.name) as runner.progress:
            runner.run()
    except KeyboardInterrupt:
        print(text.terminal(runner.results))  # on stderr: no output is replaced by a part
        raise
    return runner.results


def _renderer(kind: str) -> Callable[[Findings], str]:
    """A missing package shows here, before the work."""
    with needing_the_extra(f"a report as {kind}"):
        if kind == "html":
            from opwright.testing._sweep import page

            return page.render
        if kind == "md":
            importlib.import_module("opwright.testing._markdown")
    return {"json": results.to_json, "md": text.markdown, "txt": text.terminal}[kind]


def _is_report(path: Path) -> bool:
    """One of ours, in any of the formats."""
    with path.open("rb") as file:
        start = file.read(1024).decode(errors="replace")
    marks = f'"format": "{results.FORMAT}"', "<title>Opwright ", text.MARKDOWN_MARK
    return any(mark in start for mark in marks)


@contextlib.contextmanager
def _writing_reports(options: argparse.Namespace) -> Iterator[Callable[[Findings], None]]:
    """An output that cannot be written is refused on entry."""
    kinds = {".json": "json", ".md": "md", ".html": "html", ".htm": "html"}
    outputs = [(path, kinds.get(path.suffix.lower())) for path in options.output]
    outputs += [(options.html, "html")] * bool(options.html)
    inputs = [path for _, path in _named_files(options.join or [])]
    with contextlib.ExitStack() as stack:
        places = []
        for path, kind in outputs:
            if not kind:
                raise ValueError(f"-o takes a name that ends in .json, .md or .html, got {path}")
            new = _output.new_file(path, inputs, "report", _is_report, options.force)
            places.append((path, stack.enter_context(new), _renderer(kind)))

        def write(found: Findings) -> None:
            for path, place, render in places:
                with _output.writing(path):
                    place.write_text(render(found) + "\n", "utf-8")

        yield write


def sweep(options: argparse.Namespace) -> int:
    if options.list:
        print(*(printable(str(case)) for case in _suite(options).cases), sep="\n")
        return 0
    render = _renderer("json" if options.json else "md" if options.markdown else "txt")
    with _writing_reports(options) as write:
        with _user_code.printing_to_stderr():
            found = _join(options) if options.join else _run(options)
        write(found)
    print(render(found))
    if found.result == "not judged":
        print(
            "opwright: a port supports none of the cases, or a sweep was cut off", file=sys.stderr
        )
    return _STATUS[found.result]
