"""The gated delta rule and KDA beside transformers' code and the ceiling."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

import opwright as opw
from bench import ceilings, families
from bench.memory import copies
from bench.table import Table
from bench.timing import race

TOKENS, HV, K, V = 2048, 32, 128, 128
PROMPT = 256

# The first four of Qwen3.5-0.8B's layers, of which three run the delta rule.
QWEN3_5: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4}
QWEN3_5 |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
QWEN3_5 |= {"vocab_size": 4096}

Function = Callable[..., Any]


@dataclass(frozen=True)
class Rule:
    name: str
    ours: Function
    theirs: Function
    key_heads: int
    decay_axes: tuple[int, ...]
    tokens: int  # beside transformers, whose KDA holds several MB for each token
    compiled_chunk: int

    def inputs(self, tokens: int, rows: int = 1) -> list[Tensor]:
        q, k = (torch.randn(rows, tokens, self.key_heads, K) for _ in range(2))
        g = -0.2 * torch.rand(rows, tokens, HV, *self.decay_axes)
        return [q, k, torch.randn(rows, tokens, HV, V), g, torch.rand(rows, tokens, HV)]


RULES = (
    Rule("Qwen3.5", opw.chunk_gated_delta_rule, torch_chunk_gated_delta_rule, 16, (), 1024, 64),
    Rule("Kimi", opw.chunk_kda, chunk_kimi_delta_attention, 32, (K,), 128, 8),
)
PASSES = {"forward": False, "and backward": True}


def _check(got: tuple[Tensor, ...], want: tuple[Tensor, ...]) -> None:
    for ours, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())


def _pass(rule: Function, inputs: list[Tensor], grad: Tensor | None) -> tuple[Tensor, ...]:
    leaves = [x.requires_grad_(grad is not None) for x in inputs]
    o = rule(*leaves, use_qk_l2norm_in_kernel=True)[0]
    return (o,) if grad is None else (o, *torch.autograd.grad(o, leaves, grad))


def _compiled(rule: Rule) -> Function:
    """One chunk is compiled and called in a loop. The compiler would unroll the loop, and take
    many minutes."""
    chunk = torch.compile(inspect.unwrap(rule.theirs), dynamic=False, fullgraph=True)

    def run(*inputs: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        state, results = torch.zeros(1, HV, K, V, requires_grad=inputs[0].requires_grad), []
        options |= {"chunk_size": rule.compiled_chunk, "output_final_state": True}
        for piece in zip(*(x.split(rule.compiled_chunk, 1) for x in inputs), strict=True):
            o, state = chunk(*piece, initial_state=state, **options)
            results.append(o)
        return torch.cat(results, 1), state

    return run


def _beside_transformers() -> Table:
    times = "Opwright ms", "transformers ms", "compiled ms"
    columns = "sizes of", "T", "pass", *times, "ratio", "ratio to compiled"
    table = Table("delta-rule", f"float32, {HV} value heads of [{K}, {V}]", *columns)
    for rule in RULES:
        forms = {"ours": rule.ours, "eager": rule.theirs, "compiled": _compiled(rule)}
        inputs = rule.inputs(rule.tokens)
        for name, trains in PASSES.items():
            grad = torch.randn(1, rule.tokens, HV, V) if trains else None
            passes = {key: partial(_pass, form, inputs, grad) for key, form in forms.items()}
            _check(passes["ours"](), passes["compiled"]())
            result = race(dict(passes), seconds=1, fewest_rounds=3)
            milliseconds = (result.seconds(key) * 1e3 for key in forms)
            ratios = (result.speedup("ours", peer) for peer in ("eager", "compiled"))
            table.add(rule.name, f"{rule.tokens:,}", name, *milliseconds, *ratios)
    return table


def _ceiling() -> Table:
    title = f"The ops alone at T = {TOKENS:,}, as `opwright-bench` measures them"
    table = Table("delta-ceiling", title, "sizes of", "op", "ms", "ceiling")
    for rule, suffix in itertools.product(RULES, ("", "_grad")):
        op = rule.ours.__name__ + suffix
        sizes = f"1 {TOKENS} {rule.key_heads} {HV} {K} {V} use_qk_l2norm_in_kernel=true"
        result = ceilings.measure(f"{op} {sizes}")[0]
        table.add(rule.name, f"`{op}`", result["seconds"] * 1e3, ceilings.share(result))
    return table


def _steadiness() -> Table:
    lengths = {"short": TOKENS, "long": 10 * TOKENS}
    columns = "sizes of", "pass", *(f"T = {length:,}" for length in lengths.values()), "quotient"
    table = Table("delta-steadiness", "Microseconds for a token", *columns)
    for rule in RULES:
        inputs = {key: rule.inputs(length) for key, length in lengths.items()}
        for name, trains in PASSES.items():
            passes = {
                key: partial(_pass, rule.ours, given, given[2].detach() if trains else None)
                for key, given in inputs.items()
            }
            result = race(dict(passes), seconds=1, fewest_rounds=3)
            times = (result.seconds(key) * 1e6 / length for key, length in lengths.items())
            table.add(rule.name, name, *times, result.speedup("short", "long") / 10)
    return table


def _on_next(states: Iterator[Tensor], function: Function, *arguments: Any) -> None:
    function(next(states), *arguments)


def _step() -> Table:
    title = f"`delta_rule_update` on {HV} float32 states of [{K}, {V}] that come from memory"
    columns = "sizes of", "b", "Opwright GB/s", "in-place multiply GB/s", "share"
    table = Table("delta-step", title, *columns)
    step: Function = partial(opw.delta_rule_update, use_qk_l2norm_in_kernel=True)
    for rule, rows in itertools.product(RULES, (1, 16)):
        states, token = copies(torch.randn(rows, HV, K, V), cold=True), rule.inputs(1, rows)
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        want = rule.theirs(*token, chunk_size=1, initial_state=states[0], **options)
        _check((step(states[0], *token), states[0]), want)
        # They share the turns, so that neither finds a state that the other left in a cache.
        turns = itertools.cycle(states)
        result = race(
            {
                "ours": partial(_on_next, turns, step, *token),
                "multiply": partial(_on_next, turns, Tensor.mul_, -1),
            },
            seconds=1.5,
        )
        speeds = (2 * states[0].nbytes / result.seconds(key) / 1e9 for key in ("ours", "multiply"))
        table.add(rule.name, str(rows), *speeds, result.speedup("ours", "multiply"))
    return table


def _train(model: Any, ids: Tensor) -> None:
    model(ids, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()


def _model() -> Table:
    title = f"Four layers of Qwen3.5-0.8B with seeded float32 weights, and a prompt of {PROMPT}"
    columns = "work", "Opwright tokens/s", "transformers tokens/s", "ratio"
    table = Table("delta-model", title, *columns)
    models = families.twins(families.seeded("qwen3_5_text", QWEN3_5))
    ids = torch.randint(QWEN3_5["vocab_size"], (1, PROMPT))
    want, got = (families.prefill(model, ids).logits for model in models.values())
    _check((got,), (want,))
    works: dict[str, tuple[int, Function]] = {
        "prompt": (PROMPT, lambda model: partial(families.prefill, model, ids)),
        "decoding": (1, lambda model: families.decoding(model, ids)),
        "forward and backward": (PROMPT, lambda model: partial(_train, model.train(), ids)),
    }
    for name, (tokens, work) in works.items():
        result = race({key: work(model) for key, model in models.items()}, 1.5, fewest_rounds=3)
        speeds = (tokens / result.seconds(key) for key in ("Opwright", "transformers"))
        table.add(name, *speeds, result.speedup("Opwright", "transformers"))
    return table


def compare() -> Iterator[Table]:
    yield _beside_transformers()
    yield _ceiling()
    yield _steadiness()
    yield _step()
    yield _model()
