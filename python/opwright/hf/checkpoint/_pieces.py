"""Divides a model into pieces that `save_pretrained` can write one at a time.

Tensors that are tied, or that are stored as one, must be in the same piece.
"""

from __future__ import annotations

import re

from torch.nn import Module

from opwright.hf.checkpoint._spill import slots_of

_BLOCK = re.compile(r".*?\.\d+(?=\.|$)")  # such as model.layers.7
_SMALL_BYTES = 1 << 26  # smaller pieces are joined, since each save describes the whole model


def pieces_of(model: Module) -> list[list[str]]:
    """The names of the modules with tensors in each piece. The model is still float."""
    piece_of: dict[str, list[str]] = {}
    sizes: dict[str, int] = {}
    first_with: dict[object, str] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if not (tensors := [tensor for _, _, tensor in slots_of([module])]):
            continue
        piece_of[name], sizes[name] = [name], sum(tensor.nbytes for tensor in tensors)
        block = _BLOCK.match(f".{name}")
        for bond in block[0] if block else name.rpartition(".")[0], *map(id, tensors):
            older, newer = piece_of[first_with.setdefault(bond, name)], piece_of[name]
            if older is not newer:
                older += newer
                piece_of |= dict.fromkeys(newer, older)
    pieces: list[list[str]] = []
    room = -1
    for piece in {id(piece): piece for piece in piece_of.values()}.values():
        if (size := sum(map(sizes.__getitem__, piece))) > room:
            pieces.append([])
            room = _SMALL_BYTES
        pieces[-1] += piece
        room -= size
    return pieces
