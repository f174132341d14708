"""Valid arguments for every op, at a size that grows with `size`."""

import torch

import delta_samples
import mamba_samples
import opwright as opw
from opwright._schema import find
from support import codes


def _grad(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def linear(size):
    yield _grad(2, size, 3 * size), _grad(size + 4, 3 * size), _grad(size + 4)
    yield _grad(size, 6, dtype=torch.bfloat16), _grad(6, size + 1, dtype=torch.bfloat16).T


def linear_grad(size):
    x, weight, bias = _detached(next(linear(size)))
    yield x, weight, torch.randn(2, size, size + 4), bias


def block_diagonal_linear(size):
    yield _grad(2, size, 3, 2 * size), _grad(3, size + 4, 2 * size), _grad(3, size + 4)


def block_diagonal_linear_grad(size):
    x, weight, bias = _detached(next(block_diagonal_linear(size)))
    yield x, weight, torch.randn(2, size, 3, size + 4), bias


def mhc_pre_sinkhorn(size):
    yield _grad(2, size, 3, size + 2), _grad(15, 3 * size + 6), _grad(3), _grad(15)


def mhc_pre_sinkhorn_grad(size):
    inputs = _detached(next(mhc_pre_sinkhorn(size)))
    *results, mixes, inv_rms = opw.mhc_pre_sinkhorn(*inputs, return_saved=True)
    yield *inputs, mixes, inv_rms, *map(torch.randn_like, results)


def mhc_head(size):
    yield _grad(2, size, 3, size + 2), _grad(3, 3 * size + 6), _grad(1), _grad(3)


def mhc_head_grad(size):
    inputs = _detached(next(mhc_head(size)))
    h_in, mixes, inv_rms = opw.mhc_head(*inputs, return_saved=True)
    yield *inputs, mixes, inv_rms, torch.randn_like(h_in)


def mhc_post(size):
    yield _grad(size, 3, size + 2), _grad(size, 3, 3), _grad(size, size + 2), _grad(size, 3)


def mhc_post_grad(size):
    yield *_detached(next(mhc_post(size))), torch.randn(size, 3, size + 2)


def attention(size):
    q, k, v = _grad(2, size, 4, 8), _grad(2, size + 3, 2, 8), _grad(2, size + 3, 2, 6)
    yield _in_order("attention", {"q": q, "k": k, "v": v, "sinks": _grad(4), "causal": True})
    terms = {"bias": _grad(1, 4, size, size + 3), "seqused_k": torch.tensor([size, 2])}
    yield _in_order("attention", {"q": q, "k": k, "v": v} | terms)


def attention_grad(size):
    q, k, v, *_, sinks = _detached(next(attention(size)))
    out, lse = opw.attention(q, k, v, sinks=sinks, return_lse=True)
    saved = {"q": q, "k": k, "v": v, "sinks": sinks, "out": out, "lse": lse}
    yield _in_order("attention_grad", saved | {"out_grad": torch.randn_like(out)})


def sparse_flash_mla(size):
    q, kv, entries = _grad(2, size, 4, 8), _grad(2, size + 3, 1, 8), _grad(2, size + 2, 1, 8)
    given = {"q": q, "ori_kv": kv, "cmp_kv": entries, "ori_win_left": 2}
    chosen = torch.randint(-1, size + 2, (2, size, 1, 3))
    yield _in_order("sparse_flash_mla", given | {"cmp_sparse_indices": chosen, "sinks": _grad(4)})
    yield _in_order("sparse_flash_mla", given | {"leftpad_ori_kv": torch.tensor([0, 2])})


def sparse_flash_mla_grad(size):
    q, kv, entries, chosen, sinks, *_ = _detached(next(sparse_flash_mla(size)))
    given = {"ori_kv": kv, "cmp_kv": entries, "cmp_sparse_indices": chosen, "sinks": sinks}
    out, lse = opw.sparse_flash_mla(q, **given)
    saved = {"q": q, "out": out, "softmax_lse": lse, "out_grad": torch.randn_like(out)}
    yield _in_order("sparse_flash_mla_grad", given | saved)


def _indexer_inputs(size):
    return _grad(2, size, 3, 8), _grad(2, size + 2, 1, 8), _grad(2, size, 3)


def _chosen_entries(size):
    return torch.randint(-1, size + 2, (2, size, 1, 4), dtype=torch.int32)


def lightning_indexer(size):
    q, k, w = _detached(_indexer_inputs(size))
    given = {"q": q, "k": k, "w": w, "topk": 4, "cmp_ratio": 2}
    yield _in_order("lightning_indexer", given)
    padded = {"positions": torch.randint(-1, 3 * size, (2, size)), "return_value": False}
    yield _in_order("lightning_indexer", given | padded)


def lightning_indexer_target(size):
    q, k, _ = _detached(_indexer_inputs(size))
    yield q, k, _chosen_entries(size), 3 + torch.rand(2, 1, size, 3)


def lightning_indexer_loss(size):
    yield *_indexer_inputs(size), _chosen_entries(size), torch.rand(2, size, 1, 4)


def lightning_indexer_loss_grad(size):
    yield *_detached(next(lightning_indexer_loss(size))), torch.randn(2, size)


def sparse_lightning_indexer_kl_loss_grad(size):
    yield _detached(next(lightning_indexer_loss(size)))


def kv_cache_update(size):
    k, v = torch.randn(2, size, 2, 3), torch.randn(2, size, 2, 6)
    ends, table = torch.tensor([size, size + 3]), torch.tensor([[3, -1], [0, 2]])
    yield torch.randn(2, 2, size + 3, 3).transpose(1, 2), torch.randn(2, size + 3, 2, 6), k, v, ends
    yield torch.randn(4, size + 1, 2, 3), torch.randn(4, size + 1, 2, 6), k, v, ends, table


def quant_matmul(size):
    a, b = codes(size, 3 * size), codes(3 * size, size + 4)
    scales = torch.rand(size), torch.rand(size + 4)
    yield a, b, *scales
    yield a, opw.pack(b), *scales, torch.randn(size + 4), torch.bfloat16
    yield codes(size, 70), codes(70, size + 4), *scales, None, None, torch.rand(size, 2), 64


def quantize_per_token(size):
    yield (torch.randn(2, size, 8),)


def quantize_groups(size):
    yield torch.randn(size, 8 * size + 1), 4, 32, torch.rand(8 * size + 1)
    yield torch.randn(size, 40, dtype=torch.bfloat16), 8, 16, None, True


def quant_linear(size):
    b, scale = codes(size + 4, 3 * size).T, torch.rand(size + 4) / 100
    yield _grad(2, size, 3 * size), b, scale, _grad(size + 4)
    yield _grad(size, 3 * size, dtype=torch.bfloat16), opw.pack(b), scale
    yield _grad(size, 3 * size), b, scale, None, 64


def quant_linear_grad(size):
    b, scale = codes(3 * size, 5), torch.rand(5)
    yield torch.zeros(size, 3 * size), b, scale, torch.randn(size, 5), torch.zeros(5)
    yield torch.zeros(size, 3 * size), opw.pack(b), scale, torch.randn(size, 5)


def pack(size):
    yield (codes(size, 20 * size),)


def unpack(size):
    yield (opw.pack(codes(size, 20 * size)),)


def _groups(n, k):
    """`codes`, `scale`, `kind` and `group_size`."""
    return codes(n, k // 2).view(torch.uint8), torch.randn(n, -(-k // 32)) / 50, "u4", 32


def _packed(n, k):
    *tensors, kind, group_size = _groups(n, k)
    return opw.pack_groups(*tensors, kind=kind, group_size=group_size)


def pack_groups(size):
    yield _groups(size + 1, 20 * size)
    arguments = *_groups(size, 20 * size), None, codes(16), torch.rand(size)
    yield *arguments, torch.randperm(20 * size)


def unpack_group_tensors(size):
    yield _packed(size, 40), "u4", 32, 40


def group_linear(size):
    yield _grad(2, size, 6 * size), _packed(size + 4, 6 * size), _grad(size + 4)
    yield _grad(size, 40, dtype=torch.bfloat16), _packed(size + 1, 40), None, "float"


def group_linear_grad(size):
    yield torch.zeros(size, 6 * size), _packed(3, 6 * size), torch.randn(size, 3), torch.zeros(3)


def group_embedding(size):
    yield torch.randint(size, (2, size)), _packed(size, 40), 40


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


def _routes(size):
    """For `size` tokens and 4 experts, with both marks for a skipped route."""
    return torch.randint(-1, 5, (size, 2)), (torch.rand(size, 2) + 0.1).requires_grad_()


def rmsnorm(size):
    yield _grad(2, size, 3 * size), _grad(3 * size), 1e-5, _grad(2, size, 3 * size)


def rmsnorm_grad(size):
    x, weight, _, residual = _detached(next(rmsnorm(size)))
    yield x, torch.randn_like(x), weight, residual


def layer_norm(size):
    yield _grad(size, 3 * size), _grad(3 * size), _grad(3 * size)


def layer_norm_grad(size):
    x, weight, bias = _detached(next(layer_norm(size)))
    yield x, torch.randn_like(x), weight, bias


def gated_activation(size):
    yield _grad(2, size, 3 * size), _grad(2, size, 3 * size), "gelu_tanh"


def gated_activation_grad(size):
    gate, up, _ = _detached(next(gated_activation(size)))
    yield gate, torch.randn_like(gate), up


def multiply_add(size):
    yield _grad(2, size), _grad(2, size), _grad(2, size)


def multiply_add_grad(size):
    yield tuple(torch.randn(4, 2, size))


def rope(size):
    angles, positions = torch.randn(size + 4, 3), torch.randint(size + 4, (2, size))
    yield _grad(2, size, 4, 8), angles.cos(), angles.sin(), positions


def rope_grad(size):
    x, cos, sin, positions = _detached(next(rope(size)))
    yield cos, sin, x, positions


def embedding(size):
    yield torch.randint(size + 4, (2, size)), _grad(size + 4, 3 * size)


def embedding_grad(size):
    ids, weight = _detached(next(embedding(size)))
    yield ids, weight, torch.randn(2, size, 3 * size)


def _detached(values):
    return [value.detach() if torch.is_tensor(value) else value for value in values]


def moe_gate(size):
    yield _grad(size, 6), 2, torch.randn(6), "sigmoid", True, 2.5, 3, 2, 2
    hashed = torch.randint(6, (9, 2)), torch.randint(9, (size,))
    yield _grad(size, 6), 2, None, "sqrtsoftplus", True, 1.5, 1, 1, 1, *hashed


def moe_gate_grad(size):
    yield torch.randn(size, 6), torch.randint(6, (size, 2)), torch.randn(size, 2), 2


def moe_sparsemixer(size):
    yield torch.randn(size, 6), 0.3


def moe_router_loss(size):
    yield _grad(size, 6), torch.arange(6)


def moe_router_loss_grad(size):
    yield torch.randn(size, 6), torch.arange(6), torch.tensor(2.0), torch.tensor(0.5)


def moe_drop_routes(size):
    yield *_routes(size), 4, 2, "weight", True


def moe_drop_routes_grad(size):
    yield torch.rand(size, 2), torch.randint(-1, 4, (size, 2)), torch.randn(size, 2), True


def moe_permute(size):
    yield _grad(size, 3), _routes(size)[0], 4


def moe_permute_grad(size):
    yield torch.zeros(size, 3), torch.randint(-1, size, (size, 2)), torch.randn(2 * size, 3)


def moe_unpermute(size):
    yield _grad(size + 1, 3), *_routes(size)


def moe_unpermute_grad(size):
    rows, row_of_route, weights = _detached(next(moe_unpermute(size)))
    yield rows, row_of_route, torch.randn(size, 3), weights


def grouped_matmul(size):
    yield _grad(size, 6), _grad(2, 6, 4).mT, _indices(0, 2, size - 1), _grad(2, 4)


def grouped_matmul_grad(size):
    x, weight, offsets, bias = _detached(next(grouped_matmul(size)))
    yield x, weight, offsets, torch.randn(size, 4), bias


def moe_experts(size):
    yield _grad(size, 8), *_routes(size), _grad(4, 6, 8), _grad(4, 3, 8).mT, _grad(4, 6)


def moe_experts_grad(size):
    arguments = _detached(next(moe_experts(size)))[:5]
    yield *arguments, torch.randn(size, 2, 6), torch.randn(size, 8)


def quant_moe_experts(size):
    packed = torch.stack([opw.pack(codes(3, 8)) for _ in range(4)])
    routes = _detached(_routes(size))
    yield torch.randn(size, 8), *routes, codes(4, 6, 8), torch.rand(4, 6), packed, torch.rand(4, 8)


def group_moe_experts(size):
    stacks = (torch.stack([_packed(*shape) for _ in range(4)]) for shape in [(12, 8), (8, 6)])
    yield _grad(size, 8), *_routes(size), *stacks, _grad(4, 12)


def group_moe_experts_grad(size):
    arguments = _detached(next(group_moe_experts(size)))[:5]
    yield *arguments, torch.randn(size, 2, 12), torch.randn(size, 8)


def prune_gate_by_capacity(size):
    yield torch.randint(-1, 4, (size, 2)), torch.arange(4), 2, 2


def number_count(size):
    yield _routes(size)[0], 4


def limit_by_capacity(size):
    yield torch.randint(5, (3, size)), torch.randint(9, (size,)), 3


def assign_pos(size):
    ids = torch.randint(4, (size, 2))
    yield ids, opw.number_count(ids, 4).cumsum(0)


def random_routing(size):
    yield torch.rand(size), torch.rand(size, 2), _routes(size)[0]


def _in_order(op, named):
    schema = getattr(torch.ops.opwright, op).default._schema.arguments
    count = max(i for i, argument in enumerate(schema) if argument.name in named) + 1
    return tuple(named.get(argument.name, argument.default_value) for argument in schema[:count])


def of(op, size=5):
    """Arguments in the order of torch.ops.opwright.<op>; equal for equal sizes."""
    torch.manual_seed(size)
    if find(op).family == "mamba":
        return [_in_order(op, named) for named in mamba_samples.of(op, size)]
    if find(op).family == "delta":
        return [_in_order(op, named) for named in delta_samples.of(op, size)]
    assert op in globals(), f"add a function `{op}` to {__file__}"
    return list(globals()[op](size))


def call_of(op):
    """The public function, taking such arguments."""
    function, names = getattr(opw, op), find(op).call_order
    return lambda *arguments: function(**dict(zip(names, arguments, strict=False)))
