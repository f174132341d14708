"""Trains a mixture of experts whose experts are spread over processes.

torchrun --nproc-per-node 2 examples/moe_expert_parallel.py
"""

import datetime

import torch
import torch.distributed as dist

import opwright as opw

HIDDEN, TOKENS, STEPS = 64, 256, 60


def main() -> None:
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # the same router, and the same task, on every rank
    layer = opw.nn.MoE(HIDDEN, 128, 4 * ranks, 2, capacity_factor=1.1, group=dist.group.WORLD)
    teacher = torch.randn(HIDDEN, HIDDEN) / HIDDEN**0.5
    optimizer = torch.optim.Adam(layer.parameters(), lr=5e-3)

    torch.manual_seed(1 + rank)  # but tokens of its own
    for step in range(1, STEPS + 1):
        x = torch.randn(TOKENS, HIDDEN)
        # Each rank has its part of one loss, so the gradients of the router are summed.
        error = (layer(x) - x @ teacher).square().mean() / ranks
        optimizer.zero_grad()
        (error + 1e-2 * layer.balance_loss + 1e-3 * layer.z_loss).backward()
        dist.all_reduce(layer.gate.weight.grad)
        optimizer.step()

        if step == 1 or step % 10 == 0:
            totals = torch.stack([error.detach(), layer.dropped_routes])
            dist.all_reduce(totals)
            if rank == 0:
                print(f"step {step:2}: error {totals[0]:.3f}, {totals[1]:.0f} routes dropped")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
