"""Trains a small byte-level Mamba-3 language model on a text file, then samples from it."""

from __future__ import annotations

import argparse
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn import functional

from opwright.nn import Mamba3, MambaState

WIDTH, LAYERS, BATCH, CONTEXT = 128, 2, 8, 128
LEARNING_RATE, TEMPERATURE = 6e-3, 0.6


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(256, WIDTH)
        self.norms = torch.nn.ModuleList(torch.nn.RMSNorm(WIDTH) for _ in range(LAYERS + 1))
        self.mixers = torch.nn.ModuleList(Mamba3(WIDTH, 32, headdim=32) for _ in range(LAYERS))
        self.head = torch.nn.Linear(WIDTH, 256)

    def forward(
        self, text: torch.Tensor, states: Sequence[MambaState | None] = (None,) * LAYERS
    ) -> torch.Tensor:
        x = self.embedding(text)
        for norm, mixer, state in zip(self.norms[:-1], self.mixers, states, strict=True):
            x = x + mixer(norm(x), state)
        return self.head(self.norms[-1](x))


def train(model: Model, text: torch.Tensor, seconds: float, steps: int | None) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    start, step, done, bits = time.monotonic(), 0, 0.0, 8.0
    while done < 1:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 10, 1 - done)
        batch = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        batch = batch.long()
        loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

        step += 1
        done = min(step / steps if steps else (time.monotonic() - start) / seconds, 1)
        bits += (loss.item() / math.log(2) - bits) / min(step, 20)
        if step % 10 == 1 or done == 1:
            bar = f"\r[{'#' * int(40 * done):40}] {done:4.0%}  step {step}  {bits:.2f} bits a byte"
            print(bar, end="\n" * (done == 1), file=sys.stderr, flush=True)


@torch.no_grad()
def sample(model: Model, prompt: bytes, length: int) -> bytes:
    states = [mixer.new_state(1) for mixer in model.mixers]
    text, unseen = bytearray(prompt), torch.tensor([list(prompt)])
    for _ in range(length):
        unseen = torch.multinomial((model(unseen, states)[:, -1] / TEMPERATURE).softmax(-1), 1)
        text.append(int(unseen))
    return bytes(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="by default, Opwright's own docs")
    parser.add_argument("--seconds", type=float, default=120, help="how long to train (120)")
    parser.add_argument("--steps", type=int, help="train for so many steps instead")
    parser.add_argument("--prompt", default="The ", help="how the sample starts")
    parser.add_argument("--length", type=int, default=400, help="bytes to sample (400)")
    options = parser.parse_args()
    if options.seconds <= 0 or (options.steps is not None and options.steps < 1):
        parser.error("--seconds and --steps must be above 0")
    docs = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    try:
        text = b"\n".join(path.read_bytes() for path in ([options.file] if options.file else docs))
    except OSError as error:
        parser.error(str(error))
    if len(text) <= CONTEXT:
        parser.error(f"the text has {len(text)} bytes; it needs more than {CONTEXT}")

    torch.manual_seed(0)
    model = Model()
    train(
        model, torch.frombuffer(bytearray(text), dtype=torch.uint8), options.seconds, options.steps
    )
    print(
        sample(model, os.fsencode(options.prompt or "\n"), options.length).decode(errors="replace")
    )


if __name__ == "__main__":
    main()
