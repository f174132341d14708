"""What a sweep is about: one of our ops, or a user's function with another that makes inputs."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from opwright import _host
from opwright._schema import Op
from opwright.testing import _attrs, _case, _function, _golden, _sizes, _user_code
from opwright.testing._arrays import FLOATS, as_array, cast, has_torch
from opwright.testing._call import Call
from opwright.testing._sweep.case import Case
from opwright.testing._user_code import Function


class Subject(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def timed(self) -> str | None:
        """The words of the timed cases, if it knows good ones."""

    def dtypes(self) -> list[str]: ...

    def sizes(self, words: tuple[str, ...]) -> dict[str, list[int]]:
        """Those that can be set, with the values that they have under these words."""

    def named(self, words: tuple[str, ...]) -> tuple[str, ...]:
        """The same words, with a name for each bare number."""

    def settings_of(self, scenario: str) -> list[str]:
        """The names that it sets. Any other word has none."""

    def variants(self) -> list[str]:
        """Words that each try an option. Some may be invalid."""

    def draw(self, case: Case, seed: int) -> Call:
        """Raises ValueError if the case is invalid."""

    def check_values(self, call: Call) -> None:
        """Raises ValueError if the inputs are, without the cost of a golden."""


@dataclass(frozen=True)
class DeclaredOp:
    op: Op

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def timed(self) -> str | None:
        return self._forward.timed

    @property
    def _forward(self) -> Op:
        return _attrs.forward_of(self.op)

    def dtypes(self) -> list[str]:
        op = self._forward
        return list(next(it.dtypes for it in op.inputs + op.attrs if it.name == op.data_type))

    def sizes(self, words: tuple[str, ...]) -> dict[str, list[int]]:
        return _sizes.Sizes(self._forward, words, {}).literals()

    def named(self, words: tuple[str, ...]) -> tuple[str, ...]:
        numbers = [word for word in words if not word[0].isalpha() and "=" not in word]
        sizes = _sizes.Sizes(self._forward, numbers, {})
        return *sizes.named(numbers), *(word for word in words if word not in numbers)

    def settings_of(self, scenario: str) -> list[str]:
        known = {name.lower(): text for name, text in _sizes.scenarios(self._forward).items()}
        return [word.partition("=")[0] for word in known.get(scenario.lower(), "").split()]

    def variants(self) -> list[str]:
        op, found = self._forward, list[str]()
        for attr in (attr for attr in op.attrs if attr.name != op.data_type):
            values = ("true", "false") if attr.kind == "bool" else attr.choices or attr.dtypes
            found += [f"{attr.name}={value}" for value in values]
        found += [f"{it.name}={how}" for it in op.inputs if it.optional for how in ("auto", "none")]
        found += [f"{it.when}=true" for it in op.outputs if it.when]
        return [*op.variants, *_sizes.scenarios(op), *found]

    def draw(self, case: Case, seed: int) -> Call:
        """A 16-bit dtype goes to each input that takes it, but for those that models keep wide."""
        op = self._forward
        sizes, data = _sizes.Sizes(op, case.words, {}), json.loads(op.data)
        dtypes = {"": case.dtype} | {
            it.name: case.dtype
            for it in op.inputs
            if case.dtype in FLOATS.keys() & it.dtypes and sizes.is_present(it)
            if not (it.dtype_like or data.get(it.name, {}).get("stays_float32"))
        }
        forward_only = not case.gradients and not self.op.is_gradient
        return _case.draw(
            self.op,
            case.words,
            dtypes=dtypes,
            seed=seed,
            forward_only=forward_only,
            edges=case.edges,
        )

    def check_values(self, call: Call) -> None:
        _golden.compute(call, [it.name for it in call.op.outputs], kernels=True)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The global generators of NumPy and torch, which a user's function is likely to use."""
    with contextlib.ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())
        np.random.seed(seed % 2**32)
        if has_torch():
            import torch

            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        yield


@dataclass(frozen=True)
class OwnOp:
    golden: Function
    make: Function
    timed = None

    @property
    def name(self) -> str:
        return _user_code.name_of(self.golden)

    def dtypes(self) -> list[str]:
        return ["float32", "bfloat16", "float16"]

    def _attributes(self, words: tuple[str, ...]) -> dict[str, Any]:
        """The words that only the golden takes."""
        names = _function.parameters_of(self.golden).keys() - _function.parameters_of(self.make)
        return {name: value for name, value in _values(words).items() if name in names}

    def _settings(self, words: tuple[str, ...]) -> dict[str, Any]:
        """The arguments of `make`, but for `dtype` and `seed`."""
        own = {
            n: p
            for n, p in _function.parameters_of(self.make).items()
            if n not in ("dtype", "seed")
        }
        given = {n: v for n, v in _values(words).items() if n not in self._attributes(words)}
        maker = _user_code.name_of(self.make)
        for name in given.keys() - own.keys():
            raise ValueError(
                f"{maker} has no parameter `{name}`; it has {', '.join(own) or 'none'}"
            )
        settings = {n: p.default for n, p in own.items() if p.default is not p.empty} | given
        for name in own.keys() - settings.keys():
            raise ValueError(f"{maker} has no default for `{name}`; give {name}=VALUE")
        return settings

    def sizes(self, words: tuple[str, ...]) -> dict[str, list[int]]:
        return {n: [v] for n, v in self._settings(words).items() if type(v) is int and v > 0}

    def named(self, words: tuple[str, ...]) -> tuple[str, ...]:
        return words

    def settings_of(self, scenario: str) -> list[str]:
        return []

    def variants(self) -> list[str]:
        defaults = {n: p.default for n, p in _function.parameters_of(self.make).items()}
        return [f"{name}={not value}" for name, value in defaults.items() if type(value) is bool]

    def _make(self, case: Case, seed: int) -> Mapping[str, Any]:
        dtype: Any = _host.numpy_dtype(case.dtype)
        parameters = _function.parameters_of(self.make)
        if "dtype" in parameters and has_torch():
            import torch

            if isinstance(default := parameters["dtype"].default, torch.dtype) or default in (
                None,
                parameters["dtype"].empty,
            ):
                dtype = getattr(torch, case.dtype)
        extras = {n: v for n, v in (("dtype", dtype), ("seed", seed)) if n in parameters}
        settings = self._settings(case.words)
        try:
            with _seeded(seed):
                made = self.make(**settings, **extras)
        except Exception as error:  # the user's code may fail in any way
            raise ValueError(
                f"{_user_code.name_of(self.make)} failed: {_user_code.describe(error)}"
            ) from None
        if isinstance(made, Mapping):
            return made
        values = made if isinstance(made, (tuple, list)) else [made]
        names = list(_function.parameters_of(self.golden))
        if len(values) > len(names):
            raise ValueError(f"{len(values)} inputs were made, but {self.name} takes {len(names)}")
        return dict(zip(names, values, strict=False))

    def draw(self, case: Case, seed: int) -> Call:
        made = {**self._make(case, seed), **self._attributes(case.words)}
        chooses_dtypes = "dtype" in _function.parameters_of(self.make)
        inputs = {name: as_array(it) for name, it in made.items() if _is_tensor(it)}
        attrs = {name: it for name, it in made.items() if name not in inputs}
        for name, array in inputs.items():
            if array.dtype.name in FLOATS and not chooses_dtypes:
                inputs[name] = cast(array, case.dtype)
        trained = [name for name in inputs if getattr(made[name], "requires_grad", False)]
        call = _function.call_of(self.golden, inputs, attrs)
        random = np.random.default_rng(seed)
        douts = {
            f"dout.{name}": cast(np.asarray(random.uniform(-1, 1, spec.shape)), case.dtype)
            for name, spec in call.specs.items()
            if spec.dtype in FLOATS and case.gradients
        }
        with contextlib.suppress(ValueError):  # the golden has no gradients, and the report says so
            return _function.call_of(self.golden, inputs | douts, attrs, trained) if douts else call
        return call

    def check_values(self, call: Call) -> None:
        """The golden has run already."""


def _values(words: tuple[str, ...]) -> dict[str, Any]:
    return {name: _function.literal(text) for name, text in _attrs.from_words(words).items()}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "detach")
