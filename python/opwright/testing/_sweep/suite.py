"""The cases of a sweep. They depend on nothing but the op and the user's choices, so two machines
run the same ones."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from opwright.testing._arrays import dtype_named
from opwright.testing._call import Call
from opwright.testing._sweep.case import LAYOUTS, Case, Words, digest_of, size_word
from opwright.testing._sweep.subjects import Subject

_MIXED_CASES = 40
# Sizes that the sweep chooses itself stay below these.
_MOST_OPERATIONS, _MOST_BYTES = 4e8, 1 << 25
_TIMED_FACTORS = 4, 16, 64
_TOKEN_SIZES = "S", "T", "Sq", "m", "M", "dims"  # the first of these grows in the timed cases


@dataclass(frozen=True)
class Choices:
    """How the user narrows a sweep. Empty means all."""

    words: Words
    dtypes: tuple[str, ...] = ()
    layouts: tuple[str, ...] = ()
    gradients: bool = True
    edges: bool = True
    timed: bool = True
    seed: int = 0


def _chosen(what: str, given: Iterable[str], known: Iterable[str]) -> list[str]:
    for name in (name for name in given if name not in known):
        raise ValueError(f"the {what} must be one of {', '.join(known)}, got {name[:80]!r}")
    return list(dict.fromkeys(given))


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _other_sizes(sizes: dict[str, list[int]]) -> Iterator[tuple[str, ...]]:
    """All whole tiles; then each size alone as 1, as whole tiles, doubled, and large and ragged."""
    yield tuple(size_word(name, map(_power_of_two, axes)) for name, axes in sizes.items())
    for name, axes in sizes.items():
        for axis, size in enumerate(axes):
            for other in 1, _power_of_two(size), 2 * size, 4 * _power_of_two(size) + 1:
                yield (size_word(name, [*axes[:axis], other, *axes[axis + 1 :]]),)


def _cost(call: Call) -> float:
    """Up to 1, its golden is quick."""
    size = sum(array.nbytes for array in call.inputs.values())
    return max(sum(call.operations.values()) / _MOST_OPERATIONS, size / _MOST_BYTES)


@dataclass
class Suite:
    subject: Subject
    choices: Choices
    cases: list[Case] = field(default_factory=list)
    _seen: set[tuple[str, str, bool]] = field(default_factory=set)

    def __post_init__(self) -> None:
        fixed = self.subject.named(self.choices.words.fixed)
        self.choices = replace(self.choices, words=replace(self.choices.words, fixed=fixed))
        choices, known = self.choices, self.subject.dtypes()
        if not 0 <= choices.seed < 1 << 64:
            raise ValueError(f"the seed must be in [0, 2^64), got {choices.seed}")
        self._dtypes = _chosen("dtype", [*map(dtype_named, choices.dtypes)], known)
        self._dtypes = self._dtypes or [dtype for dtype in known if dtype != "float64"]
        self._layouts = _chosen("layout", [it.strip().lower() for it in choices.layouts], LAYOUTS)
        self._layouts = self._layouts or list(LAYOUTS)
        plain = Case((), self._dtypes[0], self._layouts[0], choices.edges, choices.gradients)
        self._first = self._narrowed(plain)
        # A mistake in the user's words shows here. However large they make the sizes, there is room
        # for the other layouts and options at those sizes.
        self._room = max(1, 4 * _cost(self.draw(self._first)))
        if choices.words.lists:
            self._add_listed()
        self._add_chosen()
        if choices.timed and not choices.words.lists:
            self._add_timed()

    def draw(self, case: Case) -> Call:
        return self.subject.draw(case, self.choices.seed)

    def _narrowed(self, case: Case) -> Case:
        """The user's words win, with the first value of each list."""
        lists = self.choices.words.lists
        firsts = (f"{name}={values[0]}" for name, values in lists.items())
        return case.with_words(*self.choices.words.fixed, *firsts)

    def _undoes_a_scenario(self, case: Case) -> bool:
        """Whether the sweep's own words set anything that a scenario of the user sets."""
        settings_of, users = self.subject.settings_of, self._first.words
        held = {name for word in users for name in settings_of(word)}
        added = (word for word in case.words if word not in users)
        return any(held & {word.partition("=")[0], *settings_of(word)} for word in added)

    def _add(self, case: Case, call: Call) -> bool:
        key = digest_of(call), case.layout, case.group == "timed"
        if is_new := key not in self._seen:
            self._seen.add(key)
            self.cases.append(case)
        return is_new

    def _offer(self, case: Case, group: str) -> bool:
        """Adds the case if it is valid, new and small enough."""
        case = replace(self._narrowed(case), group=group)
        if self._undoes_a_scenario(case):
            return False
        room = {"sizes": 1, "mixed": 1, "timed": _TIMED_FACTORS[-1]}.get(group, self._room)
        try:
            call = self.draw(case)
            if _cost(call) > room:
                return False
            self.subject.check_values(call)
        except ValueError:
            return False
        return self._add(case, call)

    def _demand(self, case: Case) -> None:
        """Adds a case that the user has asked for."""
        try:
            call = self.draw(case)
            self.subject.check_values(call)
        except ValueError as error:
            raise ValueError(f"{case}: {error}") from None
        self._add(case, call)

    def _add_listed(self) -> None:
        lists, sizes = self.choices.words.lists, self.subject.sizes(self._first.words)
        longest = max(lists, key=lambda name: (name in sizes, len(lists[name])))
        first = replace(
            self._first, group="listed", timed_size=longest if self.choices.timed else None
        )
        for dtype in self._dtypes:
            for words in self.choices.words.combinations():
                self._demand(replace(first.with_words(*words), dtype=dtype))

    def _add_chosen(self) -> None:
        first, dtypes = self._first, self._dtypes
        for dtype in dtypes if not self.choices.words.lists else ():
            self._demand(replace(first, dtype=dtype, group="dtypes"))
        for dtype in dtypes:
            self._offer(replace(first, dtype=dtype, edges=False), "dtypes")
        for layout in self._layouts[1:]:
            for dtype in dtypes:
                self._offer(replace(first, dtype=dtype, layout=layout), "layouts")
        variants = [Words.of(text).fixed for text in self.subject.variants()]
        variants = [it for it in variants if self._offer(first.with_words(*it), "options")]
        for dtype in dtypes[1:2]:
            for words in variants:
                self._offer(replace(first.with_words(*words), dtype=dtype), "options")
        free = {} if self.choices.words.lists else self.subject.sizes(first.words)
        sizes = [it for it in _other_sizes(free) if self._offer(first.with_words(*it), "sizes")]

        dice = random.Random(self.choices.seed)
        for index in range(_MIXED_CASES):
            # With none, one or two options in turn, since most ports take few of them.
            pools = [variants] * (index % 3) + [sizes] * 2
            parts = [dice.choice(pool) for pool in pools if pool]
            mixed = first.with_words(*(word for part in parts for word in part))
            self._offer(
                replace(mixed, dtype=dice.choice(dtypes), layout=dice.choice(self._layouts)),
                "mixed",
            )

    def _timed_words(self) -> Words:
        if self.subject.timed:
            return Words.of(self.subject.timed)
        sizes = self.subject.sizes(self._first.words)
        largest = max(sizes, key=lambda name: math.prod(sizes[name]), default="")
        name = next((name for name in _TOKEN_SIZES if name in sizes), largest)
        if not name:
            return Words((), {})
        first, *rest = map(_power_of_two, sizes[name])
        grown = (size_word(name, [factor * first, *rest]) for factor in _TIMED_FACTORS)
        return Words((), {name: [word.partition("=")[2] for word in grown]})

    def _add_timed(self) -> None:
        """If the user's words leave no larger case, the first one is timed."""
        words, before = self._timed_words(), len(self.cases)
        timed = replace(self._first, edges=False, timed_size=next(iter(words.lists), "size"))
        for dtype in self._dtypes[:2]:
            for listed in words.combinations():
                case = replace(timed, dtype=dtype).with_words(*words.fixed, *listed)
                self._offer(case, "timed")
        if len(self.cases) == before:
            self._demand(replace(timed, group="timed"))
