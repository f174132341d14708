"""Numbers that follow the rows of weights through transformers' rules.

Those rules stack, join, split, interleave or transpose weights on their way between a checkpoint
and a model. They cannot work on packed codes, but a column with a number for each row goes through
them as the weight would, and so tells where each row comes from.
"""

from __future__ import annotations

import torch
from torch import Tensor

_ROW_BITS, _EXPERT_BITS = 28, 16


def column_for(weight: int, shape: tuple[int, ...]) -> Tensor:
    """[outputs, 1] for a weight [outputs, inputs], and [experts, outputs, 1] for a stack.

    Args:
        weight: Its index among the weights that are followed together.
    """
    *stack, n, _ = shape
    matrices = torch.arange(stack[0] if stack else 1, device="cpu") + (weight << _EXPERT_BITS)
    numbers = (matrices[:, None] << _ROW_BITS) + torch.arange(n, device="cpu")
    return numbers.view(*stack, n, 1)


def matrices_in(numbers: Tensor) -> tuple[list[tuple[int, int]], Tensor]:
    """The weight and expert of each matrix with rows here, and each row's index in that list."""
    matrices, matrix_of_row = (numbers >> _ROW_BITS).unique(return_inverse=True)
    return [divmod(matrix, 1 << _EXPERT_BITS) for matrix in matrices.tolist()], matrix_of_row


def rows_in(numbers: Tensor) -> Tensor:
    """The index of each row in its own matrix."""
    return numbers % (1 << _ROW_BITS)
