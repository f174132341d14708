"""What describes one case of a sweep, and the words in which a user narrows them."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from opwright.testing._call import Call

LAYOUTS = "contiguous", "sliced", "transposed"
# A word with any comma before it. Within brackets, blanks and commas part nothing.
_WORD = re.compile(r"(,?)\s*((?:[^\s,;\[({]|[\[({][^\])}]*[\])}]?)+)")
_MOST_LISTED = 10_000  # combinations of a user's lists


@dataclass(frozen=True)
class Case:
    words: tuple[str, ...] = ()  # as for `opwright case`
    dtype: str = "float32"
    layout: str = LAYOUTS[0]
    edges: bool = True
    gradients: bool = True
    group: str = ""  # what the case is there to try
    timed_size: str | None = None  # the size over which its speed is plotted, if it is timed

    def __str__(self) -> str:
        layout = [self.layout] * (self.layout != LAYOUTS[0])
        return " ".join([self.dtype, *self.words, *layout, *["no-edges"] * (not self.edges)])

    def with_words(self, *words: str) -> Case:
        """A word replaces an earlier one of its name."""
        merged = {word.partition("=")[0]: word for word in (*self.words, *words)}
        return replace(self, words=tuple(merged.values()))


def size_word(name: str, sizes: Iterable[int]) -> str:
    return f"{name}={'x'.join(map(str, sizes))}"


def digest_of(call: Call) -> str:
    """Equal for equal inputs and attributes."""
    digest = hashlib.blake2b(repr(sorted(call.attrs.items())).encode(), digest_size=8)
    for name, array in call.inputs.items():
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Words:
    """Words in which a name may have a list of values, as in `S=64,128`."""

    fixed: tuple[str, ...]
    lists: dict[str, list[str]]

    @classmethod
    def of(cls, given: str | Iterable[str]) -> Words:
        text = given if isinstance(given, str) else " ".join(given)
        fixed, lists, name = list[str](), dict[str, list[str]](), ""
        for comma, word in _WORD.findall(re.sub(r"\s*=\s*", "=", text)):
            if "=" in word:
                name, _, value = word.partition("=")
                lists[name] = [value]
            elif comma and name:
                lists[name].append(word)
            elif comma and word[0].isdigit():
                raise ValueError(f"a list needs the name of its size, as in NAME=...,{word}")
            elif word[0].isdigit() and name:
                raise ValueError(f"{word!r} follows `{name}`; part the values of a list by commas")
            else:
                fixed.append(word)
        fixed += [f"{name}={values[0]}" for name, values in lists.items() if len(values) == 1]
        listed = {name: values for name, values in lists.items() if len(values) > 1}
        if math.prod(map(len, listed.values())) > _MOST_LISTED:
            raise ValueError(f"the lists have over {_MOST_LISTED} combinations")
        return cls(tuple(fixed), listed)

    def combinations(self) -> list[tuple[str, ...]]:
        """The listed words, with each value of each list."""
        words = ([f"{name}={value}" for value in values] for name, values in self.lists.items())
        return list(itertools.product(*words))
