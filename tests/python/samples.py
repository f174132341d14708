"""Valid arguments for every op, at a size that grows with `size`."""

import torch

import opwright as opw
from opwright._schema import find
from support import codes


def _grad(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def quant_matmul(size):
    a, b = codes(size, 3 * size), codes(3 * size, size + 4)
    scales = torch.rand(size), torch.rand(size + 4)
    yield a, b, *scales
    yield a, opw.pack(b), *scales, torch.randn(size + 4), torch.bfloat16


def quantize_per_token(size):
    yield (torch.randn(2, size, 8),)


def quant_linear(size):
    b, scale = codes(size + 4, 3 * size).T, torch.rand(size + 4) / 100
    yield _grad(2, size, 3 * size), b, scale, _grad(size + 4)
    yield _grad(size, 3 * size, dtype=torch.bfloat16), opw.pack(b), scale


def quant_linear_grad(size):
    b, scale = codes(3 * size, 5), torch.rand(5)
    yield torch.zeros(size, 3 * size), b, scale, torch.randn(size, 5), torch.zeros(5)
    yield torch.zeros(size, 3 * size), opw.pack(b), scale, torch.randn(size, 5)


def pack(size):
    yield (codes(size, 20 * size),)


def unpack(size):
    yield (opw.pack(codes(size, 20 * size)),)


def prelu(size):
    yield _grad(size, 3), _grad(1)
    yield _grad(2, size + 1, 4, size).permute(0, 3, 1, 2), _grad(size), "NCHW", "channel"
    yield torch.randn(size, 3), _grad(1, 3), "NCHW", "element"


def prelu_grad(size):
    x = torch.randn(size + 1, 3, size)
    yield x, torch.randn(size), torch.randn_like(x), "NLC", "channel"


def _indices(*values):
    return torch.tensor(values, dtype=torch.int32)


def compressor(size):
    weights, ape = (_grad(12, size), _grad(12, size)), _grad(4, 12)
    yield _grad(2, 3 * size, size), *weights, None, ape, 4, None, None, None, None, 2
    cache, starts = torch.randn(3, 8, 24), _indices(5, 0)
    edges = _indices(0, size, 3 * size)
    yield _grad(3 * size, size), *weights, cache, None, 4, _indices(2, 0), edges, None, starts, 2, 3


def compressor_grad(size):
    x, wkv, wgate = (t.detach() for t in next(compressor(size))[:3])
    out, *saved = opw.compressor(x, wkv, wgate, return_saved=True)
    yield x, wkv, wgate, torch.randn_like(out), *saved


def rmsnorm_rope(size):
    angles = torch.randn(size, 3)
    yield _grad(2, size, 2 * size), _grad(2 * size), angles.cos(), angles.sin()


def rmsnorm_rope_grad(size):
    x, weight, cos, sin = (t.detach() for t in next(rmsnorm_rope(size)))
    yield x, weight, cos, sin, torch.randn_like(x)


def of(op, size=5):
    """Arguments in the order of torch.ops.opwright.<op>; equal for equal sizes."""
    torch.manual_seed(size)
    return list(globals()[op](size))


def call_of(op):
    """The public function, taking such arguments."""
    function, names = getattr(opw, op), find(op).call_order
    return lambda *arguments: function(**dict(zip(names, arguments, strict=False)))
