"""`opwright case`, `run` and `verify`."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from opwright import _output, _schema
from opwright._printable import printable
from opwright.testing import (
    _attrs,
    _case,
    _dump,
    _json,
    _judge,
    _load,
    _opening,
    _sizes,
    _terminal,
    _user_code,
)
from opwright.testing._golden import Progress
from opwright.testing._tolerance import Overrides

_UNITS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}


@contextlib.contextmanager
def _progress_bar(title: str) -> Iterator[Progress | None]:
    """On a terminal, and only once there is progress to show."""
    try:
        from tqdm import tqdm
    except ImportError:
        yield None
        return
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(
        total=1000, desc=title, bar_format=layout, leave=False, disable=None, delay=0.2
    ) as bar:

        def show(fraction: float) -> None:
            bar.update(int(1000 * fraction) - bar.n)

        yield show


@contextlib.contextmanager
def naming(file: str) -> Iterator[None]:
    """Turns errors into a ValueError that starts with the name of the file."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror or error}") from None
    except (ValueError, MemoryError) as error:
        raise ValueError(f"{file}: {str(error) or 'out of memory'}") from None


def _dtypes(options: argparse.Namespace) -> dict[str, str]:
    return {name: dtype for name, _, dtype in (word.rpartition("=") for word in options.dtype)}


def _load_options(options: argparse.Namespace) -> _load.LoadOptions:
    attrs, dtypes = _attrs.from_words(options.attr), _load.float_dtypes(_dtypes(options))
    return _load.LoadOptions(options.op, attrs, dtypes, tuple(options.ignore))


# ---- case and run ----


def _list_cases(ops: list[_schema.Op]) -> None:
    for op in ops:
        print(op.name, op.case)
        for name, words in _sizes.scenarios(op).items():
            print(f"    {name}: {words}")


def case(options: argparse.Namespace) -> None:
    op = options.op and _schema.find(options.op)
    if options.list:
        _list_cases(
            [_attrs.forward_of(op)] if op else [o for o in _schema.OPS if not o.is_gradient]
        )
        return
    if not op or not options.output:
        raise ValueError("give an op and -o FILE, or --list")
    if not 0 <= options.seed < 1 << 64:
        raise ValueError(f"the seed must be in [0, 2^64), got {options.seed}")
    with (
        _dump.writer(options.output, [], options.force) as write,
        _progress_bar("golden") as progress,
    ):
        call = _case.draw(
            op,
            [*options.words, *options.attr],
            dtypes=_dtypes(options),
            seed=options.seed,
            forward_only=options.forward_only,
            edges=options.edges,
            progress=progress,
        )
        metadata, tensors = _case.as_dump(call, kernels=False, progress=progress)
        write(metadata | {"seed": str(options.seed)}, tensors)
    print(f"Wrote {printable(options.output)}: {', '.join(tensors)}")


def run(options: argparse.Namespace) -> None:
    load_options, kernels = _load_options(options), not options.reference
    with _dump.writer(options.output, _dump.files_of(options.file), options.force) as write:
        with naming(options.file), _progress_bar("golden") as progress:
            call = _load.load(_dump.open_dump(options.file), load_options, judged=False)
            metadata, tensors = _case.as_dump(call, kernels=kernels, progress=progress)
        write(metadata, tensors)
    print(f"Wrote {printable(options.output)}: {', '.join(tensors)}")


# ---- verify ----


def _seconds(text: str) -> float:
    number, unit = re.split(r"(?=[^\W\d]*$)", text.strip().lower(), maxsplit=1)
    with contextlib.suppress(ValueError, KeyError):
        if 0 < (seconds := float(number) * _UNITS[unit]) < math.inf:
            return seconds
    raise ValueError(f"--time must be a duration such as 1.5ms, 300us or 2s, got {text!r}")


def _by_name(option: str, words: list[str]) -> dict[str, float]:
    try:
        return {name: float(value) for name, _, value in (word.rpartition("=") for word in words)}
    except ValueError:
        raise ValueError(
            f"--{option} takes a number, or TENSOR=NUMBER; got {' '.join(words)}"
        ) from None


def overrides_of(options: argparse.Namespace) -> Overrides:
    return Overrides.of(**{t: _by_name(t, vars(options)[t]) for t in ("atol", "rtol", "ulps")})


def _judge_file(
    file: str,
    options: argparse.Namespace,
    load_options: _load.LoadOptions,
    overrides: Overrides,
    golden: _user_code.Function | None,
) -> _judge.Report:
    with naming(file):
        call = _opening.open_first(file, load_options, golden)
    other = None
    if options.against is not None:
        with naming(options.against):
            other = _opening.open_other(options.against, load_options, golden, call)
    with naming(file), _progress_bar("golden") as progress:
        return _judge.judge(call, other, options.criterion, overrides, progress)


@contextlib.contextmanager
def needing_the_extra(option: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        raise ValueError(f"{option} needs `pip install 'opwright[verify]'`") from None


def verify(options: argparse.Namespace) -> int:
    if not options.html:
        return _print_reports(options, lambda _: {})[0]
    with needing_the_extra("--html"):
        from opwright.testing import _html
    dumps = [*options.files, *filter(None, [options.against])]
    inputs = [path for dump in dumps for path in _dump.files_of(dump)]
    with _output.new_file(options.html, inputs, "report", _html.is_page, options.force) as place:
        status, sections = _print_reports(options, _html.section)
        with _output.writing(options.html):
            place.write_text(_html.render(sections), "utf-8")
    return status


def _print_reports(
    options: argparse.Namespace, section_of: Callable[[_judge.Report], dict[str, Any]]
) -> tuple[int, list[dict[str, Any]]]:
    """Returns the exit status, and a section of the HTML page for each dump."""
    load_options = _load_options(options)
    seconds = None if options.time is None else _seconds(options.time)
    overrides = overrides_of(options)
    with _user_code.printing_to_stderr():
        golden = None if options.golden is None else _user_code.find(options.golden)
    if seconds and len(options.files) > 1:
        raise ValueError("--time is that of one dump; give one file")
    if options.markdown:
        with needing_the_extra("--markdown"):
            from opwright.testing import _markdown
    status, entries, sections = 0, list[dict[str, Any]](), []
    for file in options.files:
        try:
            with _user_code.printing_to_stderr():
                report = _judge_file(file, options, load_options, overrides, golden)
        except ValueError as error:
            status, message = 2, printable(str(error), 2000)
            print("opwright:", message, file=sys.stderr)
            entries.append({"file": file, "passed": False, "error": str(error)})
            sections.append({"error": message})
            if options.markdown:
                print(_markdown.render_unusable(message), end="\n\n")
            continue
        report.speed = _judge.speed(report.call, seconds) if seconds else None
        status = max(status, int(not report.passed))
        entries.append(_json.entry_of(report))
        sections.append(section_of(report))
        if not options.json:
            print((_markdown.render if options.markdown else _terminal.render)(report), end="\n\n")
        del report  # frees its tensors before the next dump is loaded
    if options.json:
        print(json.dumps({"passed": status == 0, "files": entries}, indent=1))
    elif len(entries) > 1:
        print(f"{sum(entry['passed'] for entry in entries)} of {len(entries)} dumps pass.")
    return status, sections
