"""The result of `evaluate`, and how it prints."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from opwright.hf._summary import size_in_words


@dataclass(repr=False)
class Evaluation:
    """A model beside its float form. It prints as a short report. What does not apply is None.

    Attributes:
        tokens: How many tokens of the text were read.
        kl: The mean KL divergence of its predictions from the float model's, in nats.
        top1: The share of predictions whose likeliest token, or label, is the float model's.
        cosine: For an encoder, the mean cosine between the two embeddings of a passage.
        least_cosine: The lowest of those.
        bytes: The size of its parameters and buffers.
        prompt_speed: The tokens a second that it reads.
        speed: The tokens a second that it generates.
        layers: The layers that cost most, with their shares of the KL or of 1 - cosine.
        roles: The same for all layers of one role together, by their glob.
        why_unranked: Why there are no `layers`.
        skip: Layers that are worth keeping float, if that was seen to help.
        kl_with_skip, cosine_with_skip, bytes_with_skip: Of the model that `skip` gives.
    """

    tokens: int
    kl: float | None = None
    top1: float | None = None
    cosine: float | None = None
    least_cosine: float | None = None
    perplexity: float | None = None
    float_perplexity: float | None = None
    bytes: int | None = None
    float_bytes: int | None = None
    prompt_speed: float | None = None
    float_prompt_speed: float | None = None
    speed: float | None = None
    float_speed: float | None = None
    layers: dict[str, float] = field(default_factory=dict)
    roles: dict[str, float] = field(default_factory=dict)
    why_unranked: str | None = None
    skip: list[str] = field(default_factory=list)
    kl_with_skip: float | None = None
    cosine_with_skip: float | None = None
    bytes_with_skip: int | None = None

    def __repr__(self) -> str:
        blocks = [line_of(self)], _beside_float(self), _costs(self), _advice(self)
        return "\n\n".join("\n".join(block) for block in blocks if block)


def line_of(result: Evaluation) -> str:
    figures = []
    if result.cosine is not None:
        figures.append(f"cosine {result.cosine:.5f} (least {result.least_cosine:.5f})")
    if result.kl is not None:
        figures += f"KL {result.kl:.3g}", f"top1 {result.top1:.1%}"
    if result.perplexity is not None:
        before = f"{result.float_perplexity:.2f} to " if result.float_perplexity else ""
        figures.append(f"perplexity {before}{result.perplexity:.2f}")
    beside = " beside the float model" * (result.kl is not None or result.cosine is not None)
    return f"On {result.tokens:,} tokens{beside}: {', '.join(figures) or 'nothing to compare'}"


def _beside_float(result: Evaluation) -> list[str]:
    rows: list[tuple[str, str, Callable[..., str]]] = [
        ("perplexity", "perplexity", "{:.2f}".format),
        ("size", "bytes", size_in_words),
        ("prompt tokens/s", "prompt_speed", "{:.1f}".format),
        ("generated tokens/s", "speed", "{:.1f}".format),
    ]
    table = [["", "float", "quantized", "ratio"] if result.float_bytes else ["", "quantized"]]
    for label, name, in_words in rows:
        ours, theirs = getattr(result, name), getattr(result, f"float_{name}")
        if ours and theirs:
            table.append([label, in_words(theirs), in_words(ours), f"{ours / theirs:.3f}"])
        elif ours:
            table.append([label, in_words(ours)])
    return [f"{label:18}" + "".join(f" {cell:>11}" for cell in cells) for label, *cells in table]


def _costs(result: Evaluation) -> list[str]:
    if not result.layers:
        return [f"The layers are not ranked, since {result.why_unranked}."]
    loss = "the KL" if result.cosine is None else "1 - cosine"
    titles = f"The layers that cost most, by their share of {loss}:", "All layers of a role:"
    lines = []
    for title, shares in zip(titles, (result.layers, result.roles), strict=True):
        lines += [title] * bool(shares)
        lines += (f"{share:8.1%}  {name}" for name, share in shares.items())
    return lines


def _advice(result: Evaluation) -> list[str]:
    if not result.skip or result.bytes_with_skip is None:
        return ["Keeping those float was tried, and does not help."] * bool(result.layers)
    is_encoder = result.cosine is not None
    gain = (
        f"cosine {result.cosine_with_skip:.5f}" if is_encoder else f"KL {result.kl_with_skip:.3g}"
    )
    size = size_in_words(result.bytes_with_skip)
    if result.bytes and result.bytes_with_skip < result.bytes:
        size += " (smaller, as a float head shares its weights with the embeddings)"
    return [  # the option comes last, where people and scripts copy it from
        f"For {gain} at {size}, keep these layers float:",
        f"  --skip {shlex.quote(','.join(result.skip))}",
    ]
