"""python -m bench.cuda [WORD...]: each CUDA op beside PyTorch and the card's ceiling."""

from __future__ import annotations

import argparse

import torch

from bench.cuda import timing
from bench.cuda.case import Case, Inputs, tensors_in
from bench.cuda.peers import cases_with, compiled, fill_compiler_cache
from bench.table import Table

_MOST_SETS = 64


def _check(case: Case, inputs: Inputs) -> int:
    """Gives the fewest bytes that the op can move: each input and each result once."""
    ours, theirs = (
        tensors_in(function(*[tensor.clone() for tensor in inputs]))
        for function in (case.ours, case.peer)
    )
    for got, want in zip(ours, theirs, strict=True):
        bound = case.tolerance * want.abs().max().item()
        torch.testing.assert_close(got, want, rtol=0, atol=bound, msg=f"{case.op}: {{}}".format)
    return sum(tensor.nbytes for tensor in inputs + ours)


def _sets(case: Case) -> list[Inputs]:
    """Enough that no call finds its inputs in L2."""
    first = case.make()
    wanted = 4 * torch.cuda.get_device_properties().L2_cache_size // sum(t.nbytes for t in first)
    return [first, *(case.make() for _ in range(min(wanted, _MOST_SETS - 1)))]


def _profile(cases: list[Case]) -> None:
    for case in cases:
        sets = _sets(case)
        moved, ours = _check(case, sets[0]), timing.Replay(case.ours, sets)
        seconds = timing.race({"ours": ours})["ours"]
        rates = f"{moved / seconds / 1e9:.0f} GB/s, {case.operations / seconds / 1e12:.0f} TOP/s"
        print(f"{case.op} {case.shape}: {seconds * 1e6:.1f} us, {rates}")
        for kernel, share in ours.kernels().items():
            print(f"  {share * 1e6:8.1f}  {kernel.replace('(anonymous namespace)::', '')[:70]}")


def _compare(cases: list[Case], mode: str) -> None:
    bandwidth = timing.copy_bandwidth()
    rates = {unit: timing.product_rate(unit) for unit in {c.unit for c in cases if c.operations}}
    ceilings = [f"{rate / 1e12:.0f} TOP/s in {unit}" for unit, rate in rates.items()]
    title = ", ".join([f"With a copy at {bandwidth / 1e9:.0f} GB/s", *sorted(ceilings)])
    columns = "op", "shape", "µs", "to eager", "to compiled", "bound by", "% of ceiling"
    table = Table("cuda", title.replace("torch.", ""), *columns)
    for case in cases:
        sets = _sets(case)
        moving = _check(case, sets[0]) / bandwidth
        multiplying = case.operations and case.operations / rates[case.unit]
        functions = {"ours": case.ours, "eager": case.peer, "compiled": compiled(case, mode)}
        seconds = timing.race({name: timing.Replay(it, sets) for name, it in functions.items()})
        ours = seconds["ours"]
        ratios = seconds["eager"] / ours, seconds["compiled"] / ours
        bound = "memory" if moving > multiplying else "arithmetic"
        share = f"{100 * max(moving, multiplying) / ours:.0f}"
        table.add(case.op, case.shape, ours * 1e6, *ratios, bound, share)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cuda", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="only the cases whose op or shape has one")
    add("--profile", action="store_true", help="time our kernels one by one, and no peer")
    add("--mode", default="default", help="torch.compile's, such as max-autotune-no-cudagraphs")
    options = parser.parse_args()
    if not (cases := cases_with(options.words)):
        parser.error("no case has any of these words")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    if options.profile:
        _profile(cases)
        return
    if options.mode == "default":
        fill_compiler_cache(options.words)
    _compare(cases, options.mode)


if __name__ == "__main__":
    main()
