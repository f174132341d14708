"""Plain rounding to each low-bit format."""

import dataclasses

import torch

from opwright.nn import Groups

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E4M3 = torch.float8_e4m3fn


def _paired(nibbles):
    nibbles = torch.nn.functional.pad(nibbles, (0, nibbles.shape[1] % 2)).byte()
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def _largest(weight, size):
    """The largest magnitude in each group, and that for each weight."""
    padded = torch.nn.functional.pad(weight.abs(), (0, -weight.shape[1] % size))
    largest = padded.unflatten(1, (-1, size)).amax(2).clamp(min=1e-6)
    return largest, lambda scale: scale.float().repeat_interleave(size, 1)[:, : weight.shape[1]]


def integers(weight, bits, size, has_zero=False):
    k = weight.shape[1]
    size = size or k
    largest, spread = _largest(weight, size)
    middle = 1 << bits - 1
    scale = (largest / (middle - 2)).bfloat16()
    zero = middle + torch.arange(scale.numel()).view_as(scale) % 3 - 1 if has_zero else None
    codes = (weight / spread(scale)).round() + (middle if zero is None else spread(zero))
    codes = _paired(codes) if bits == 4 else codes.byte()
    return Groups(codes, scale, f"u{bits}", size, k, None if zero is None else zero.byte())


def _reordered(weight):
    group_of_input = torch.arange(weight.shape[1]) % -(-weight.shape[1] // 16)
    order = group_of_input.argsort(stable=True)
    return dataclasses.replace(integers(weight[:, order], 4, 16, True), order=order.int())


def _fp8(weight, size):
    size = min(size or weight.shape[1], weight.shape[1])
    largest, spread = _largest(weight, size)
    codes = (weight / spread(largest / 400)).to(_E4M3).view(torch.uint8)
    return Groups(codes, largest / 400, "e4m3", size, weight.shape[1])


def _fp4(weight, size):
    largest, spread = _largest(weight, size)
    factor = 1.0 if size == 32 else 1 / torch.tensor(300.0)
    scale = largest / 6 / factor
    scale = scale.log2().ceil().exp2().bfloat16() if size == 32 else scale.to(_E4M3)
    values = weight / spread(scale) / factor
    codes = (values.abs()[..., None] - _E2M1).abs().argmin(2) + 8 * (values < 0)
    return Groups(
        _paired(codes),
        scale if size == 32 else scale.view(torch.uint8),
        "u4",
        size,
        weight.shape[1],
        table=torch.cat([2 * _E2M1, -2 * _E2M1]).char(),
        channel_scale=torch.full((len(weight),), 0.5) * factor,
        scale_kind="float" if size == 32 else "e4m3",
    )


FORMATS = {
    "int4": lambda weight: integers(weight, 4, 16),
    "int4 with zeros": lambda weight: integers(weight, 4, 16, has_zero=True),
    "int4 in groups of 32": lambda weight: integers(weight, 4, 32),
    "int4 per channel": lambda weight: integers(weight, 4, None, has_zero=True),
    "int4 reordered": _reordered,
    "int8": lambda weight: integers(weight, 8, 16),
    "int8 with zeros": lambda weight: integers(weight, 8, 16, has_zero=True),
    "fp8": lambda weight: _fp8(weight, None),
    "fp8 in blocks": lambda weight: _fp8(weight, 32),
    "mxfp4": lambda weight: _fp4(weight, 32),
    "nvfp4": lambda weight: _fp4(weight, 16),
}
