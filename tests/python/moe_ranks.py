"""Scenes for several ranks on the loopback interface. Ranks are forked, to import torch once."""

import copy
import datetime
import functools
import io
import itertools
import multiprocessing
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import opwright as opw
from opwright.distributed import clip_grad_norm_, global_gather, global_scatter
from opwright.nn import MoE

SHORT_TIMEOUT = 2
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
STORES = itertools.count()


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


def padding_is_left_out(rank, ranks):
    whole, shard = whole_and_shard(16, 12, 4, capacity_factor=0.8)
    x, mask = torch.randn(2, 9, 16), torch.arange(9) >= torch.tensor([[5], [1]])
    torch.testing.assert_close(shard(x[rank], mask[rank]), whole(x, mask)[rank])
    torch.testing.assert_close(summed(shard.balance_loss), whole.balance_loss)


class Model(torch.nn.Module):
    def __init__(self, group, use_reentrant=None):
        super().__init__()
        torch.manual_seed(1)
        self.before, self.use_reentrant = torch.nn.Linear(16, 16), use_reentrant
        self.blocks = torch.nn.Sequential(*(MoE(16, 12, 8, group=group) for _ in range(2)))

    def forward(self, x):
        if self.use_reentrant is None:
            return self.blocks(self.before(x))
        return checkpoint(self.blocks, self.before(x), use_reentrant=self.use_reentrant)


def assert_is_part_of(model, whole):
    for (name, got), want in zip(model.named_parameters(), whole.parameters(), strict=True):
        held = model.get_submodule(name.rpartition(".")[0]).held if "experts" in name else ...
        torch.testing.assert_close(got, want[held], msg=f"{name}: {{}}".format)


def train(model, optimizer, x, clip=clip_grad_norm_):
    optimizer.zero_grad()
    (model(x) - x).square().mean().backward()
    norm = clip(model.parameters(), 1e-3)
    optimizer.step()
    return norm


def ddp_trains_as_one_process(rank, ranks):
    """On 4 ranks, each expert is on two of them."""
    group, _ = dist.new_subgroups(2)
    for use_reentrant in (None, False, True):
        whole, model = Model(None), copy.deepcopy(Model(group, use_reentrant))
        for parameter in model.parameters() if rank >= 2 else ():
            parameter.detach().zero_()  # DDP starts replicas alike
        wrapped = DistributedDataParallel(model)
        optimizers = [torch.optim.SGD(each.parameters(), 100) for each in (whole, model)]
        for x in torch.randn(3, ranks, 9, 16):
            want = train(whole, optimizers[0], x, torch.nn.utils.clip_grad_norm_)
            torch.testing.assert_close(train(wrapped, optimizers[1], x[rank]), want)
        assert_is_part_of(model, whole)

    whole, shard = whole_and_shard(16, 12, 4)
    wrapped, x = copy.deepcopy(DistributedDataParallel(shard)), torch.randn(ranks, 9, 16)
    shard = wrapped.module
    whole(x).sum().backward()
    for call, share in ((wrapped, 1 / ranks), (shard, 1)):
        shard.zero_grad()
        call(x[rank]).sum().backward()
        want = whole.experts.down_proj.grad[shard.experts.held] * share
        torch.testing.assert_close(shard.experts.down_proj.grad, want)


def what_would_mix_the_ranks_is_refused(rank, ranks):
    torch.manual_seed(rank)
    layer, x = MoE(16, 12, 4, group=dist.group.WORLD), torch.randn(9, 16)
    with pytest.raises(RuntimeError, match=r"`gate\.weight` differs between the ranks"):
        layer(x)
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer would copy"):
        ZeroRedundancyOptimizer(layer.parameters(), torch.optim.SGD).step()
    with pytest.raises(RuntimeError, match="FSDP"):
        fully_shard(layer)(x)


def another_ranks_share_is_refused(rank, ranks):
    whole, model = Model(None), Model(dist.group.WORLD)
    optimizer, x = torch.optim.Adam(model.parameters(), 0), torch.randn(9, 16)
    train(model, optimizer, x)
    layer, file, files = model.blocks[0], io.BytesIO(), [None] * ranks
    state = {key: value.clone().add_(1) for key, value in layer.state_dict().items()}
    torch.save([state, optimizer.state_dict()], file)
    dist.all_gather_object(files, file.getvalue())
    mine, theirs = (torch.load(io.BytesIO(files[at])) for at in (rank, 1 - rank))
    cloned = {key: value.clone() for key, value in theirs[0].items()}

    for target, state in (
        (layer, theirs[0]),
        (layer, cloned),
        (whole.blocks[0], mine[0]),
        (optimizer, theirs[1]),
    ):
        with pytest.raises(RuntimeError, match="another rank's share"):
            target.load_state_dict(state)
    assert_is_part_of(model, whole)

    plain = copy.deepcopy({key: value.detach() for key, value in layer.named_parameters()})
    optimizer.load_state_dict(mine[1])
    for assign in (False, True):
        layer.load_state_dict(mine[0], assign=assign)
        torch.testing.assert_close(layer.experts.down_proj, plain["experts.down_proj"] + 1)
    layer.load_state_dict(plain)  # a share as it was stored before state dicts held DTensors
    assert_is_part_of(model, whole)

    everything = dcp_state.StateDictOptions(full_state_dict=True)
    gathered = dcp_state.get_model_state_dict(model, options=everything)
    torch.testing.assert_close(gathered, whole.state_dict())


def training_resumes(rank, ranks, folder, step):
    """Loads the checkpoint of the last step, which other ranks took, and takes and saves one."""
    whole, model = Model(None), Model(dist.group.WORLD if ranks > 1 else None)
    wrapped, batches = DistributedDataParallel(model), torch.randn(4, 4, 9, 16)[: step + 1]
    optimizers = [torch.optim.SGD(each.parameters(), 100, 0.9) for each in (whole, model)]

    def state():
        weights, moments = dcp_state.get_state_dict(wrapped, optimizers[1])
        return {"model_state_dict": weights, "optim_state_dict": moments}

    if step:
        loaded = state()
        dcp.load(loaded, checkpoint_id=f"{folder}/step{step - 1}")
        dcp_state.set_state_dict(wrapped, optimizers[1], **loaded)
    train(wrapped, optimizers[1], batches[step].chunk(ranks)[rank])
    dcp.save(state(), checkpoint_id=f"{folder}/step{step}")
    for x in batches:
        train(whole, optimizers[0], x)
    assert_is_part_of(model, whole)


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
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)  # a forked process has none of its parent's threads
    dist.init_process_group("gloo", f"file://{path}", world_size=ranks, rank=rank)
    scene(rank, ranks)


def on_ranks(scene, ranks, folder):
    torch.ones(1, requires_grad=True).backward(torch.ones(1))  # more imports, and so before forking
    opw.nn.MoE(1, 1, 2)
    path, fork = f"{folder}/store{next(STORES)}", multiprocessing.get_context("fork").Process
    children = [fork(target=join, args=(scene, rank, ranks, path)) for rank in range(ranks)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * ranks, scene
    print(f"{scene} passed on {ranks} ranks", flush=True)


def main(folder):
    for scene, ranks in (
        (rows_travel_as_in_paddle, 2),
        (the_layer_matches_one_process, 2),
        (the_layer_matches_one_process, 4),
        (ranks_may_differ_in_what_they_train_and_pass, 2),
        (padding_is_left_out, 2),
        (ddp_trains_as_one_process, 2),
        (ddp_trains_as_one_process, 4),
        (what_would_mix_the_ranks_is_refused, 2),
        (another_ranks_share_is_refused, 2),
        *(
            (functools.partial(training_resumes, folder=folder, step=step), ranks)
            for step, ranks in enumerate([2, 4, 1, 2])
        ),
        (a_rank_dies, 3),
        (a_rank_hangs, 2),
    ):
        on_ranks(scene, ranks, folder)


if __name__ == "__main__":
    main(sys.argv[1])
