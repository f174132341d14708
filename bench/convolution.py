"""The convolutions beside the bandwidth of memory."""

from __future__ import annotations

from collections.abc import Iterator

from bench import ceilings
from bench.table import Table

_CHANNELS = ":[1,1,1792]"
_PROBLEMS = {
    "forward, channels dense": f"causal_conv1d_fn 1 1792 2048 4 x={{}}{_CHANNELS} out={_CHANNELS}",
    "forward, tokens dense": "causal_conv1d_fn 1 1792 2048 4 x={}",
    "backward, channels dense": f"causal_conv1d_fn_grad 1 1792 2048 4 x={{}}{_CHANNELS} "
    f"out_grad={_CHANNELS} x_grad={_CHANNELS}",
    "backward, tokens dense": "causal_conv1d_fn_grad 1 1792 2048 4 x={}",
    "a step of 16 x 4,352": "causal_conv1d_update 16 4352 4 4 x={}[16,4352]",
}
_DTYPES = "float32", "bfloat16"


def compare() -> Iterator[Table]:
    title = "Four taps with a bias and silu on 1,792 channels of 2,048 tokens, beside the ceiling"
    table = Table("convolution", title, "pass", *_DTYPES)
    for name, problem in _PROBLEMS.items():
        lines = (f"{problem.format(dtype)} bias=auto activation=silu" for dtype in _DTYPES)
        table.add(name, *(ceilings.share(ceilings.measure(line)[0]) for line in lines))
    yield table
