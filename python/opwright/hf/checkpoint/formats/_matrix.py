"""What the readers share: finding a matrix's tensors, and checking scales and column orders."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from opwright.hf.checkpoint._files import CONFIG, Stored
from opwright.nn import Groups

FLOATS = "F32", "BF16", "F16"
E8M0 = "F8_E8M0", "U8"  # the byte e is 2^(e - 127), and 255 is NaN
WHOLE = 0  # as the size of a block: all rows, or all columns
GROUP_MULTIPLE = 16

_IS_NOT_CODES = re.compile(r"(scales?|scale_inv|zero_point|qscale_weight)$")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Scheme:
    """One way in which a config says that weights are stored.

    Attributes:
        name: For messages, such as "W4A16".
        block: The rows and columns that share a scale.
        is_symmetric: None if the config does not say.
        is_reordered: Whether the config says that scale groups are not runs of columns.
        targets: Patterns for the start of a layer's name. They choose among the schemes that fit.
    """

    name: str
    reader: type[Matrix]
    bits: int
    block: tuple[int, int] = 1, WHOLE
    is_symmetric: bool | None = True
    is_reordered: bool = False
    is_w8a8: bool = False
    targets: tuple[re.Pattern[str], ...] = ()

    def __post_init__(self) -> None:
        if self.block[1] % GROUP_MULTIPLE:
            raise ValueError(
                f"its scheme is {self.name} in groups of {self.block[1]}, and Opwright runs "
                f"multiples of {GROUP_MULTIPLE}"
            )

    def names(self, key: str) -> bool:
        """Whether the layer of this weight is among its targets."""
        return any(target.match(key.removesuffix(".weight")) for target in self.targets)


def grid_of(shape: Shape, block: tuple[int, int]) -> Shape:
    """The shape of the scales. Blocks at the edges may be partial."""
    counts = (-(-size // step) if step else 1 for size, step in zip(shape[-2:], block, strict=True))
    return *shape[:-2], *counts


class Matrix:
    """The stored tensors of one weight, or of a stack with a weight for each expert.

    Making one checks their dtypes and shapes, and reading it their values. Tensors are named by
    their *role*, which is the last part of their name in a linear layer, such as "weight_scale".

    Attributes:
        key: The name that the weight has in a float checkpoint.
        shape: [outputs, inputs], after the experts of a stack.
        block: The scheme's, along the axes of `shape`.
        is_flipped: Whether the weight has its inputs first in a float checkpoint.
        tensors: Those that belong to it.
        doubts: What reading has found that may be an error of the writer.
    """

    codes_role: ClassVar[str] = "weight"
    codes_dtypes: ClassVar[tuple[str, ...]]
    looks_like_floats: ClassVar[bool] = False  # so only its scheme's targets have this form

    def __init__(self, scheme: Scheme, key: str, stored: Mapping[str, Stored]) -> None:
        self.scheme, self.key, self._stored = scheme, key, stored
        self.tensors: list[Stored] = []
        self.doubts: set[str] = set()
        self.block, self.is_flipped = scheme.block, False
        self.codes = stored[self._name_of(self.codes_role)]
        self.tensors.append(self.codes)
        if self.codes.dtype not in self.codes_dtypes:
            raise self.misfit(self.codes, f"must be {' or '.join(self.codes_dtypes)}")
        self.shape = self.check()
        if 0 in self.shape:
            raise self.codes.fault("is empty")

    @classmethod
    def key_if_codes(cls, stored: Stored) -> str | None:
        """The weight's name, if this tensor is named or typed as the codes of this form."""
        if cls.codes_role == "weight":
            is_codes = stored.dtype in cls.codes_dtypes and not _IS_NOT_CODES.search(stored.key)
            return stored.key if is_codes and len(stored.shape) > 1 else None
        if cls.codes_role.startswith("weight_"):
            key = stored.key.removesuffix(cls.codes_role.removeprefix("weight"))
            return key if key != stored.key else None
        layer, _, role = stored.key.rpartition(".")
        return f"{layer}.weight" if role == cls.codes_role else None

    def check(self) -> Shape:
        """Finds the other tensors, and returns `shape`."""
        raise NotImplementedError

    def read(self, expert: int | None = None) -> Groups:
        raise NotImplementedError

    def flipped(self) -> Self | None:
        """The other way to understand it, for a model that keeps its weights transposed."""
        other = copy.copy(self)
        other.is_flipped = not self.is_flipped
        return other

    @property
    def group_size(self) -> int:
        return min(self.block[1] or self.shape[-1], self.shape[-1])

    # ---- Headers ----

    def _name_of(self, role: str) -> str:
        """A stack is a parameter of its own name: `down_proj` has `down_proj_scale`."""
        if self.key.endswith(".weight"):
            return self.key.removesuffix("weight") + role
        return self.key + (role.removeprefix("weight") if role.startswith("weight") else f"_{role}")

    def find(self, *roles: str) -> Stored | None:
        """The first of them that is stored."""
        stored = next(filter(None, map(self._stored.get, map(self._name_of, roles))), None)
        self.tensors += [stored] if stored else []
        return stored

    def need(self, *roles: str) -> Stored:
        if stored := self.find(*roles):
            return stored
        raise self.codes.fault(
            f"is {self.scheme.name} by {CONFIG}, but `{self._name_of(roles[0])}` is missing"
        )

    def zero_point(self) -> Stored | None:
        """compressed-tensors'. Some writers store one of zeros for a symmetric scheme."""
        if not self.scheme.is_symmetric:
            return self.need("weight_zero_point")
        if (stored := self.find("weight_zero_point")) and not stored.is_zero():
            raise stored.fault(f"belongs to another scheme, since {CONFIG} says `symmetric`")
        return None

    def misfit(self, stored: Stored, demand: str) -> ValueError:
        got = f"{stored.dtype} {list(stored.shape)}"
        return stored.fault(f"{demand}, got {got} ({CONFIG}: its scheme is {self.scheme.name})")

    def expect(self, stored: Stored, dtypes: Sequence[str], *shapes: Shape) -> Stored:
        if stored.dtype not in dtypes or stored.shape not in shapes:
            kind = "floats" if dtypes[0] in FLOATS else dtypes[0]
            raise self.misfit(stored, f"must be {kind} of shape {list(shapes[0])}")
        return stored

    def expect_axes(self, *counts: int) -> Shape:
        if len(self.codes.shape) not in counts:
            raise self.misfit(self.codes, f"must have {' or '.join(map(str, counts))} axes")
        return self.codes.shape

    def scale_shapes(self, shape: Shape, block: tuple[int, int]) -> list[Shape]:
        """Writers drop axes of size 1, and store one scale for a channel scheme or the reverse."""
        grid, stack = grid_of(shape, block), shape[:-2]
        if block[1] != WHOLE:
            return [grid]
        return [grid, (*shape[:-1], 1), shape[:-1], *self.scalar_shapes(stack)]

    @staticmethod
    def scalar_shapes(stack: Shape) -> list[Shape]:
        """Of one value for each matrix, or for all."""
        return [(*stack, 1), (*stack, 1, 1), stack, (1,), ()]

    # ---- Values ----

    @staticmethod
    def values(stored: Stored, expert: int | None) -> Tensor:
        """FP8 comes as bytes."""
        values = stored.read(None if stored.shape in ((), (1,)) else expert)
        return values.view(torch.uint8) if stored.dtype.startswith("F8") else values

    def scales(self, stored: Stored, expert: int | None) -> Tensor:
        """In their own dtype; E8M0 as bfloat16, which holds it exactly."""
        scale = self.values(stored, expert)
        if stored.dtype in E8M0:
            exponents = scale.to(torch.int16) << 7
            scale = exponents.clamp_(min=1 << 6).view(torch.bfloat16)  # 2^-127 is subnormal
        if not all(bound.isfinite() for bound in scale.aminmax()):
            raise stored.fault("has a scale that is NaN or infinite")
        return scale

    def e4m3_bytes(self, stored: Stored, expert: int | None) -> Tensor:
        data = self.values(stored, expert)
        if data.max() == 0xFF or data.view(torch.int8).max() == 0x7F:
            raise stored.fault("holds NaN")
        return data

    def for_each_row(self, grid: Tensor, rows_per_block: int) -> Tensor:
        """Scales or zeros [outputs, groups], from any of the `scale_shapes`."""
        n = self.shape[-2]
        grid = grid if grid.ndim == 2 else grid.reshape(-1, 1)
        if len(grid) in (1, n):
            return grid.expand(n, -1).contiguous()
        return grid.repeat_interleave(rows_per_block, 0)[:n]

    def order(self, g_idx: Stored | None, expert: int | None) -> Tensor | None:
        """The columns sorted by their scale group.

        In a reordered scheme even a sorted `g_idx` gives one, so that all experts have one form.
        """
        if not g_idx:
            return None
        group_of_column = self.values(g_idx, expert).long()
        runs = torch.arange(self.shape[-1], device="cpu") // self.group_size
        if not self.scheme.is_reordered and group_of_column.equal(runs):
            return None
        groups, order = group_of_column.sort(stable=True)
        if groups[0] < 0 or groups[-1] > runs[-1]:
            wrong = groups[0] if groups[0] < 0 else groups[-1]
            raise g_idx.fault(f"is out of range: it has {wrong}, for {runs[-1] + 1} groups")
        if not groups.equal(runs):
            raise g_idx.fault(f"has unequal groups, but {CONFIG} gives each {self.group_size}")
        return order.int()
