"""What this CPU can do, which decides the best form of a peer."""

from __future__ import annotations

from pathlib import Path


def has(word: str) -> bool:
    """A flag such as `avx512_vnni`, or a vendor."""
    return word in Path("/proc/cpuinfo").read_text().split()


def has_bf16() -> bool:
    """Without these instructions PyTorch's bfloat16 products are slow, which would flatter us."""
    return has("avx512_bf16") or has("bf16")  # x86's flag, and Arm's
