"""Scenes for several ranks on the loopback interface. Ranks are forked, to import torch once."""

import datetime
import itertools
import multiprocessing
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import opwright as opw
from opwright.distributed import global_gather, global_scatter
from opwright.nn import MoE

SHORT_TIMEOUT = 2


def rows_travel_as_in_paddle(rank, ranks):
    local_count = torch.tensor([[2, 1, 1, 1], [1, 1, 2, 1]][rank])
    global_count = torch.tensor([[2, 1, 1, 1], [1, 1, 2, 1]][rank])
    # Row c of rank 1 is 12. Only one rank asks for a gradient.
    x = (torch.arange(5.0) + 10 * rank).bfloat16()[:, None].expand(5, 3).requires_grad_(rank == 0)
    arrived = global_scatter(x, local_count, global_count)
    assert arrived[:, 0].tolist() == [[0, 1, 10, 2, 11], [3, 12, 13, 4, 14]][rank]
    back = global_gather(arrived * (2 + rank), local_count, global_count)
    factors = torch.tensor([[2, 2, 2, 3, 3], [2, 2, 3, 3, 3]][rank])[:, None]
    assert torch.equal(back, x * factors)
    back.backward(x.detach())
    assert rank == 1 or torch.equal(x.grad, x * factors)

    with pytest.raises(ValueError, match=["rank 1 were refused", r"= 5 rows, got 4"][rank]):
        global_scatter(x[rank:], local_count, global_count)
    with pytest.raises(ValueError, match=["rank 1 were refused", "rank 0 has another"][rank]):
        global_scatter(x, local_count, global_count + rank * torch.tensor([1, -1, 0, 0]))
    with pytest.raises(ValueError, match="another shape or dtype"):
        global_gather(x.float() if rank else x, local_count, global_count)
    with pytest.raises(ValueError, match="3 experts cannot be shared among 2 ranks"):
        MoE(4, 4, 3, group=dist.group.WORLD)


def summed(tensor):
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total


def whole_and_shard(*sizes, **options):
    for group in (None, dist.group.WORLD):
        torch.manual_seed(1)
        yield MoE(*sizes, group=group, **options)


def compare_with_one_process(rank, lengths, options):
    layers = whole, shard = tuple(whole_and_shard(16, 12, 8, 3, selection_bias=True, **options))
    held = slice(8 // len(lengths) * rank, 8 // len(lengths) * (rank + 1))
    assert torch.equal(shard.experts.down_proj, whole.experts.down_proj[held])
    whole.gate.e_score_correction_bias[-2:] = -9  # no token for these, which are all of a rank of 4
    whole.experts.reset_parameters()
    shard.load_state_dict(whole.state_dict())

    x, grad = torch.randn(2, sum(lengths), 16)
    x[-3:] = x[:1]  # equal weights on different ranks
    mine = slice(sum(lengths[:rank]), sum(lengths[: rank + 1]))
    part = x[mine].clone().requires_grad_(lengths[rank] > 0)
    outs = whole(x.requires_grad_()), shard(part)
    for layer, out, out_grad in zip(layers, outs, (grad, grad[mine]), strict=True):
        ((out * out_grad).sum() + layer.balance_loss + layer.z_loss).backward()

    close = torch.testing.assert_close
    close(outs[1], outs[0][mine])
    close(shard.expert_count, whole.expert_count)
    assert not whole.expert_count[-2:].any()
    assert (whole.dropped_routes > 0) == ("capacity_factor" in options and any(lengths))
    for name in ("dropped_routes", "balance_loss", "z_loss"):
        close(summed(getattr(shard, name)), getattr(whole, name))
    close(summed(shard.gate.weight.grad), whole.gate.weight.grad)
    close(shard.experts.gate_up_proj.grad, whole.experts.gate_up_proj.grad[held])
    close(shard.experts.down_proj.grad, whole.experts.down_proj.grad[held])
    if lengths[rank]:
        close(part.grad, x.grad[mine])


def the_layer_matches_one_process(rank, ranks):
    batches = [[11, 20, 7, 9][:ranks], [0, 25, 0, 6][:ranks], [0] * ranks]
    limits = [
        {"capacity_factor": 0.8, "drop_policy": policy, "renormalize": policy == "choice"}
        for policy in ("position", "choice", "weight")
    ]
    for lengths, options in itertools.product(batches, [{}, *limits]):
        compare_with_one_process(rank, lengths, options)


def ranks_may_differ_in_what_they_train_and_pass(rank, ranks):
    whole, shard = whole_and_shard(16, 12, 4, capacity_factor=0.8)
    x = torch.randn(2, 9, 16)
    whole(x).sum().backward()
    shard.requires_grad_(rank == 0)
    shard(x[rank]).sum().backward()
    if rank == 0:
        torch.testing.assert_close(shard.experts.down_proj.grad, whole.experts.down_proj.grad[:2])

    x = x.bfloat16()
    with torch.autocast("cpu"):
        want, got = whole(x)[rank], shard(x[rank].float() if rank else x[rank])
    assert got.dtype == torch.bfloat16
    assert (got - want).norm() < 2**-7 * want.norm()  # rows return rounded

    dtype = [torch.bfloat16, torch.float16][rank]
    with pytest.raises(ValueError, match=r"one dtype, got torch\.bfloat16 and torch\.float16"):
        shard.to(dtype)(x[rank].to(dtype))


def the_others_raise(rank, stop):
    group = dist.new_group(timeout=datetime.timedelta(seconds=SHORT_TIMEOUT))
    layer, x = MoE(16, 12, 6, capacity_factor=1, group=group), torch.randn(9, 16)
    out = layer(x)
    dist.barrier()
    if rank == 1:
        stop()
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        out.sum().backward() or layer(x)
    assert time.monotonic() - start < 3 * SHORT_TIMEOUT


def a_rank_dies(rank, ranks):
    the_others_raise(rank, lambda: os._exit(0))


def a_rank_hangs(rank, ranks):
    the_others_raise(rank, lambda: time.sleep(2 * SHORT_TIMEOUT) or os._exit(0))


def join(scene, rank, ranks, path):
    signal.alarm(120)
    dist.init_process_group("gloo", f"file://{path}", world_size=ranks, rank=rank)
    scene(rank, ranks)


def main(folder):
    torch.ones(1, requires_grad=True).backward(torch.ones(1))  # more imports, and so before forking
    opw.nn.MoE(1, 1, 2)
    for scene, ranks in (
        (rows_travel_as_in_paddle, 2),
        (the_layer_matches_one_process, 2),
        (the_layer_matches_one_process, 4),
        (ranks_may_differ_in_what_they_train_and_pass, 2),
        (a_rank_dies, 3),
        (a_rank_hangs, 2),
    ):
        path = f"{folder}/{scene.__name__}{ranks}"
        fork = multiprocessing.get_context("fork").Process
        children = [fork(target=join, args=(scene, rank, ranks, path)) for rank in range(ranks)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0] * ranks, scene.__name__
        print(f"{scene.__name__} passed on {ranks} ranks", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
