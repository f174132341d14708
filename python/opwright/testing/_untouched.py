"""Finds the results in a dump that are still the golden of `opwright case`. No device made them,
so they prove nothing and are not judged."""

from __future__ import annotations

import hashlib

import numpy as np

from opwright.testing import _names
from opwright.testing._arrays import FLOATS, Array, cast
from opwright.testing._call import Call
from opwright.testing._tolerance import Expected

METADATA_KEY = "golden"
REFERENCE = "float64 reference"  # ends the `source` of a dump of goldens


def distinct(golden: Array) -> Array:
    """In a dtype that a device's result would not have, so that a right result differs from the
    golden that it replaces. Floats are float64 already, and bytes may be a packed matrix."""
    if golden.dtype.kind != "i":
        return golden
    narrow = golden.astype(np.int32)
    return (
        narrow if golden.dtype == np.int64 and (narrow == golden).all() else golden.astype(np.int64)
    )


def digest(array: Array) -> str:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return hashlib.blake2b(data, digest_size=6, person=array.dtype.name.encode()).hexdigest()


def _has_the_goldens_bits(call: Call, got: Array, it: Expected) -> bool:
    """For a dump without digests. Where an op is inexact, another float64 code differs from ours in
    some last bit."""
    if got.dtype != np.float64 or it.dtype not in FLOATS or it.dtype == "float64":
        return False
    if not np.array_equal(got, it.golden, equal_nan=True):
        return False
    if source := call.metadata.get("source"):  # sums of float32 may be exact in anyone's float64
        return source.endswith(REFERENCE)
    return it.may_widen and not np.array_equal(cast(got, it.dtype), got, equal_nan=True)


def find(call: Call, expected: dict[str, Expected]) -> list[str]:
    """Refuses a dump in which too little is left to judge."""
    results = {name: call.results[name] for name in expected}
    if digests := call.metadata.get(METADATA_KEY, "").split():
        same = [name for name, got in results.items() if digest(got) in digests]
    else:
        same = [n for n, got in results.items() if _has_the_goldens_bits(call, got, expected[n])]
    if len(same) == len(results):
        has_own_dtypes = all(results[n].dtype.name == call.specs[n].dtype for n in same)
        hint = f". If it gave these very bits, remove the metadata `{METADATA_KEY}`"
        raise ValueError(
            "there is nothing to judge: its results are still the golden; replace them with the "
            "device's, in the device's dtypes" + hint * bool(digests and has_own_dtypes)
        )
    # One in the op's own dtype may be a device's right answer, since others were replaced.
    same = [name for name in same if results[name].dtype.name != call.specs[name].dtype]
    forward = {param.name for param in _names.results_of(call.op)} & results.keys()
    for param in call.op.outputs if not forward <= set(same) else ():
        if param.name in same and (not param.optional or param.when):
            label = call.label(param.name)
            raise ValueError(f"`{label}` is still the golden; --ignore {label} judges the rest")
    return same
