"""What a sweep found, as plain data that goes to and from JSON."""

from __future__ import annotations

import dataclasses
import json
import math
import types
import typing
from dataclasses import dataclass, field
from typing import Any, Literal

from opwright._printable import printable

FORMAT = "opwright sweep 1"
LEAST_RATE = 1e6  # a smaller peak or bandwidth has lost its prefix, as in 989 for 989 TOP/s
Status = Literal["pass", "FAIL", "unsupported", "skipped"]


@dataclass
class TensorError:
    name: str
    passed: bool
    max_abs: float
    rms: float
    of_tolerance: float  # the largest error over its bound


@dataclass
class Timing:
    passes: str  # "forward" or "training"
    seconds: float
    operations: float
    bytes: float


@dataclass
class Shrunk:
    case: str
    report: str
    dump: str | None = None


@dataclass
class Outcome:
    status: Status
    reason: str = ""
    lacks_gradients: bool = False
    tensors: list[TensorError] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    shrunk: Shrunk | None = None


@dataclass
class CaseFacts:
    group: str
    dtype: str
    digest: str  # of its inputs
    # A timed case is one point of a curve: its words without the size that varies.
    curve: str | None = None
    size_name: str = ""
    size: float = 0


@dataclass
class Run:
    """One port on one device."""

    name: str
    port: str
    device: str
    is_peer: bool = False  # Opwright, which is there to compare with
    peak: float | None = None  # operations a second
    bandwidth: float | None = None  # bytes a second
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by case

    def count(self, status: Status) -> int:
        return sum(it.status == status for it in self.outcomes.values())

    @property
    def result(self) -> str:
        return "FAIL" if self.count("FAIL") else "pass" if self.count("pass") else "not judged"


@dataclass
class Findings:
    op: str
    golden: str
    seed: int
    cases: dict[str, CaseFacts] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_complete: bool = False

    @property
    def result(self) -> str:
        found = {run.result for run in self.runs if not run.is_peer}
        if "FAIL" in found:
            return "FAIL"
        return "pass" if found == {"pass"} and self.is_complete else "not judged"


def name_apart(runs: list[Run]) -> None:
    """Numbers the runs that have the same name."""
    names = [run.name for run in runs]
    for index, run in enumerate(runs):
        if names.count(run.name) > 1:
            run.name += f" ({names[: index + 1].count(run.name)})"


def to_json(results: Findings) -> str:
    """JSON has no NaN or infinity, so those are strings."""

    def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {
            k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields
        }

    head = {"format": FORMAT, "passed": results.result == "pass"}
    return json.dumps(head | dataclasses.asdict(results, dict_factory=plain), indent=1)


def _decoded(kind: Any, value: Any, name: str) -> Any:
    """A value of JSON as that annotation says."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _decoded(arguments[0], value, name)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        return kind(**{key: _decoded(hint, value.get(key), key) for key, hint in hints.items()})
    if origin is list and isinstance(value, list):
        return [_decoded(arguments[0], item, name) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _decoded(arguments[1], item, name) for key, item in value.items()}
    if kind is float and (
        value in ("inf", "nan") or (type(value) in (int, float) and 0 <= value < 1e308)
    ):
        return float(value)
    if (type(value) is kind and kind is not float) or (origin is Literal and value in arguments):
        return value
    raise ValueError(f"its `{name}` is missing or damaged")


def from_json(data: bytes) -> Findings:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"it is no JSON, as `opwright sweep -o FILE.json` writes ({error})"
        ) from None
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise ValueError("it is not the JSON of `opwright sweep`")
    results: Findings = _decoded(Findings, value, "results")
    if any(case not in results.cases for run in results.runs for case in run.outcomes):
        raise ValueError("its `cases` are damaged")
    return results


def joined(parts: list[Findings]) -> Findings:
    """The ports of several sweeps of one op, side by side. Opwright's own runs are left out."""
    first = parts[0]
    whole = Findings(
        first.op, first.golden, first.seed, is_complete=all(it.is_complete for it in parts)
    )
    different = set[str]()
    for part in parts:
        if part.op != first.op:
            raise ValueError(
                f"a sweep of {printable(part.op)} cannot join one of {printable(first.op)}"
            )
        for name, facts in part.cases.items():
            if whole.cases.setdefault(name, facts).digest != facts.digest:
                different.add(name)
        whole.runs += [run for run in part.runs if not run.is_peer]
        whole.notes += [note for note in part.notes if note not in whole.notes]
    if different:
        whole.notes.append(
            f"{len(different)} cases had other inputs in one sweep than in another, so their "
            "errors compare only roughly. The seed, or the version of Opwright or NumPy, differs."
        )
    if any(part.cases.keys() != whole.cases.keys() for part in parts):
        whole.notes.append("The sweeps did not all run the same cases.")
    return whole
