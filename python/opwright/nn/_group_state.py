"""`Groups` in state dicts and pickles. This is a storage format: what it has written must load.

A matrix `weight` has an entry `weight_<field>` for each of its tensors, in which E4M3 bytes are
`float8_e4m3fn`. A last entry, `weight_format`, is int64 [bits, in_features, group_size, flags],
where the flags tell which of the `_OPTIONAL` tensors there are. In a stack of matrices, the other
entries have one more axis in front.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opwright.nn._groups import TENSORS, Groups
from opwright.nn._loading import State, faults_of_shape

FIELDS = *TENSORS, "format"
_OPTIONAL = {"zero": 1, "table": 2, "channel_scale": 4, "order": 8}
_E4M3 = torch.float8_e4m3fn
_DTYPES = {
    "codes": (torch.uint8, _E4M3),
    "scale": (torch.float32, torch.bfloat16, torch.float16, _E4M3),
    "zero": (torch.uint8,),
    "channel_scale": (torch.float32,),
    "table": (torch.int8,),
    "order": (torch.int32,),
    "format": (torch.int64,),
}

Entries = dict[str, Tensor]  # by field


def entries_of(groups: Groups) -> Entries:
    entries = groups.tensors()
    for field, kind in ("codes", groups.kind), ("scale", groups.scale_kind):
        if kind == "e4m3":
            entries[field] = entries[field].view(_E4M3)
    flags = sum(flag for field, flag in _OPTIONAL.items() if field in entries)
    sizes = [groups.bits, groups.in_features, groups.group_size, flags]
    return entries | {"format": torch.tensor(sizes, device="cpu")}


def groups_of(entries: Entries, index: int | tuple[()] = ()) -> Groups:
    """`index` picks one of a stack."""
    bits, in_features, group_size, _ = entries["format"].tolist()
    tensors: dict[str, Any] = {f: entries[f].detach()[index] for f in TENSORS if f in entries}
    groups = Groups(kind=f"u{bits}", group_size=group_size, in_features=in_features, **tensors)
    if groups.codes.dtype == _E4M3:
        groups = replace(groups, codes=groups.codes.view(torch.uint8), kind="e4m3")
    if groups.scale.dtype == _E4M3:
        groups = replace(groups, scale=groups.scale.view(torch.uint8), scale_kind="e4m3")
    return groups if groups.codes.is_meta else groups.map(Tensor.cpu)


def entries_in(state: State, key: str) -> Entries:
    return {field: state[f"{key}_{field}"] for field in FIELDS if f"{key}_{field}" in state}


def faults_of_groups(state: State, key: str, shape: Sequence[int]) -> Iterator[str]:
    """Of the entries for the matrix, or stack, `key`. They load together or not at all."""
    entries = entries_in(state, key)
    if key in state:
        got = getattr(state[key], "dtype", type(state[key]).__name__)
        yield (
            f"{key} is {got}, but its layer is low-bit; load float weights first, then quantize "
            "(a quantized checkpoint is no state dict: opwright.hf.load opens it)"
        )
    elif entries and (absent := [f for f in ("codes", "scale", "format") if f not in entries]):
        given = next(iter(entries))
        yield f'Missing key "{key}_{absent[0]}": it must be loaded together with "{key}_{given}"'
    elif entries:
        yield from list(_faults_of_dtypes(entries, key)) or _faults_of_sizes(state, key, shape)


def _faults_of_dtypes(entries: Entries, key: str) -> Iterator[str]:
    for field, tensor in entries.items():
        if (got := getattr(tensor, "dtype", type(tensor).__name__)) not in _DTYPES[field]:
            yield f"{key}_{field} must be {' or '.join(map(str, _DTYPES[field]))}, got {got}"


def _faults_of_sizes(state: State, key: str, shape: Sequence[int]) -> Iterator[str]:
    (*rows, k), sizes = shape, state[f"{key}_format"]
    if sizes.is_meta or sizes.shape != (4,):
        yield f"{key}_format must hold four numbers: bits, in_features, group_size and flags"
        return
    bits, in_features, group_size, flags = sizes.tolist()
    if bits not in (4, 8) or in_features != k or group_size < 1 or flags not in range(16):
        yield f"{key}_format is {sizes.tolist()}, but must be [4 or 8, {k}, a group size, flags]"
        return
    for field, flag in _OPTIONAL.items():
        if (f"{key}_{field}" in state) != bool(flags & flag):
            problem = "Missing" if flags & flag else "Unexpected"
            yield f'{problem} key "{key}_{field}", by the flags in "{key}_format"'
    by_group = *rows, -(-k // group_size)
    shapes = {
        "codes": (*rows, -(-k * bits // 8)),
        "scale": by_group,
        "zero": by_group,
        "channel_scale": rows,
        "table": (*rows[:-1], 16),
        "order": (*rows[:-1], k),
    }
    for field, wanted in shapes.items():
        yield from faults_of_shape(state, f"{key}_{field}", wanted)
