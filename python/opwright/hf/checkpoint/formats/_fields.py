"""Codes of 4 or 8 bits, which fill int32 words from the low bits up.

Transposing and reordering work on whole words: moving single nibbles would take several times as
long as reading the file.
"""

from __future__ import annotations

import torch
from torch import Tensor

# For a distance in bits, the lower half of every run of twice that many.
_LOWER_HALVES = {4: 0x0F0F0F0F, 8: 0x00FF00FF, 16: 0x0000FFFF}


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def as_bytes(words: Tensor, count: int, bits: int) -> Tensor:
    """The bytes that hold the first `count` fields of each row, which may be bytes already."""
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return data[:, : -(-count * bits // 8)]


def unpacked(words: Tensor, count: int, bits: int) -> Tensor:
    """The first `count` fields of each row, as a byte each."""
    data = as_bytes(words, count, bits)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(1)[:, :count]


def packed(fields: Tensor, bits: int) -> Tensor:
    """The bytes of each row, from a byte for each field."""
    if bits == 8:
        return fields
    nibbles = torch.nn.functional.pad(fields, (0, fields.shape[1] % 2))
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def as_words(data: Tensor) -> Tensor:
    """Of the bytes of each row. Zeros fill its last word."""
    padded = torch.nn.functional.pad(data, (0, -data.shape[1] % 4))
    return padded.flatten().view(torch.int32).view(len(padded), -1)


def transpose_squares(words: Tensor, bits: int) -> Tensor:
    """In place: among each 32 / bits rows, field j of row i changes places with field i of row j.

    Each step swaps the two off-diagonal quarters of squares twice as large as the last step's.
    """
    for distance, mask in _LOWER_HALVES.items():
        if distance >= bits:
            first, second = words.view(-1, 2, distance // bits * words.shape[1]).unbind(1)
            difference = (first >> distance).bitwise_xor_(second).bitwise_and_(mask)
            second ^= difference
            first ^= difference.bitwise_left_shift_(distance)
    return words


def reordered(words: Tensor, order: Tensor, bits: int) -> Tensor:
    """Of words [k * bits / 32, n] that are packed along k: code c becomes code `order[c]`.

    Transposing the squares gives each k a row of words, so that rows are all that has to move.
    """
    fields, n = 32 // bits, words.shape[1]
    padded = torch.nn.functional.pad(words, (0, -n % fields)).contiguous()
    rows = transpose_squares(padded.view(len(words) * fields, -1), bits)
    rows = rows.index_select(0, torch.nn.functional.pad(order, (0, len(rows) - len(order))))
    return transpose_squares(rows, bits).view(len(words), -1)[:, :n]
