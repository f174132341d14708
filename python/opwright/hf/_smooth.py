"""SmoothQuant: a channel with outliers is divided by a factor in the layer that makes it, and the
weights that read it are multiplied by the same. So a checkpoint needs nothing more.

The factors are powers of two, which round no weight. The float model then gives the same results,
and that is how each choice of a source and its readers is checked.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoTokenizer

from opwright.hf._quantize import matrices_of

_WINDOW, _CHECKED_TOKENS, _MOST_EXPONENT = 512, 8, 8


def batches_of(
    model: Any, calibration: str | Iterable[str] | Tensor, tokenizer: Any
) -> list[Tensor]:
    if isinstance(calibration, Tensor):
        if calibration.is_floating_point() or calibration.ndim not in (1, 2):
            raise ValueError("accelerate: a `calibration` tensor must be token ids [rows, tokens]")
        rows = list(torch.atleast_2d(calibration).long())
    else:
        texts = [calibration] if isinstance(calibration, str) else list(calibration)
        if not all(isinstance(text, str) for text in texts):
            raise TypeError(
                "accelerate: `calibration` must be text, texts or a tensor of token ids"
            )
        tokenizer = tokenizer or _tokenizer_of(model)
        rows = [
            torch.tensor(tokenizer(text, verbose=False)["input_ids"])
            for text in texts
            if text.strip()
        ]
    longest = getattr(getattr(model, "config", None), "max_position_embeddings", None) or _WINDOW
    batches = [
        piece[None] for row in rows if len(row) for piece in row.split(min(longest, _WINDOW))
    ]
    if not batches:
        raise ValueError("accelerate: `calibration` has no tokens")
    return batches


def _tokenizer_of(model: Any) -> Any:
    source = getattr(model, "name_or_path", "")
    try:
        if source:
            return AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError):
        pass
    raise ValueError("accelerate: no tokenizer was saved with the model; pass `tokenizer`")


@dataclass
class _Link:
    """A norm or linear layer, the modules that read its channels, and each channel's peak."""

    source: Any
    readers: dict[str, Any] = field(default_factory=dict)
    peak: Any = 0.0

    def factors(self, strength: float) -> Tensor:
        columns = (matrices_of(reader)[0].flatten(0, -2) for reader in self.readers.values())
        weight_peak = torch.stack([torch.maximum(m.amax(0), -m.amin(0)) for m in columns]).amax(0)
        exponents = strength * self.peak.log2() - (1 - strength) * weight_peak.float().log2()
        exponents = exponents.where(exponents.isfinite(), torch.nan)
        exponents = (exponents - exponents.nanmedian()).nan_to_num(0)
        factors: Tensor = exponents.round().clamp(-_MOST_EXPONENT, _MOST_EXPONENT).exp2()
        return factors

    def changes(self, strength: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Each weight, and what to multiply it by."""
        factors = self.factors(strength)
        weight = matrices_of(self.source)[0]
        yield weight, 1 / (factors if weight.ndim == 1 else factors[:, None])
        if getattr(self.source, "bias", None) is not None:
            yield self.source.bias.detach(), 1 / factors
        for reader in self.readers.values():
            yield matrices_of(reader)[0], factors


def _run(model: Any, ids: Tensor) -> Tensor:
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    out = model(ids, decoder_input_ids=ids) if has_decoder else model(ids)
    result: Tensor = out if isinstance(out, Tensor) else out[0]
    return result


def _weight_rank(module: Any) -> int:
    weight = module._parameters.get("weight")
    return weight.ndim if weight is not None and weight.is_floating_point() else 0


def _find_links(model: Any, chosen: list[str], batches: Iterable[Tensor]) -> list[_Link]:
    """A reader is given the memory of a norm's result, or is the `down_proj` of an `up_proj`."""
    links: dict[torch.nn.Module, _Link] = {}
    latest: list[Any] = [None, None]  # the norm that ran last, and its result
    names = {module: name for name, module in model.named_modules()}

    def after_norm(norm: Any, inputs: Any, result: Any) -> None:
        latest[:] = (norm, result) if isinstance(result, Tensor) else (None, None)

    def before_reader(reader: Any, inputs: Any) -> None:
        x, (source, result) = inputs[0] if inputs else None, latest
        parent, _, last = names[reader].rpartition(".")
        if not isinstance(x, Tensor) or not x.is_floating_point() or not x.numel():
            return
        if last == "down_proj":
            source = getattr(model.get_submodule(parent), "up_proj", None)
        elif result is None or x.data_ptr() != result.data_ptr():
            return
        is_source = isinstance(source, torch.nn.Module) and _weight_rank(source)
        if (
            is_source
            and len(matrices_of(source)[0]) == x.shape[-1] == matrices_of(reader)[0].shape[-1]
        ):
            link = links.setdefault(source, _Link(source))
            link.readers[names[reader]] = reader
            link.peak = x.abs().reshape(-1, x.shape[-1]).amax(0).float().clamp(min=link.peak)

    with ExitStack() as hooks:
        for module, name in names.items():
            if _weight_rank(module) == 1 and "norm" in type(module).__name__.lower():
                hooks.enter_context(module.register_forward_hook(after_norm))
            elif _weight_rank(module) == 2 or name in chosen:
                hooks.enter_context(module.register_forward_pre_hook(before_reader))
        for ids in batches:
            _run(model, ids)
    return [link for link in links.values() if link.readers.keys() & set(chosen)]


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def smooth(
    model: Any, chosen: list[str], batches: list[Tensor], strength: float, progress: bool
) -> set[str]:
    """Returns the names of the layers whose inputs it has smoothed."""
    smoothed: set[str] = set()
    with _evaluating(model):
        links = _find_links(model, chosen, tqdm(batches, "Calibrating", disable=not progress))
        ids = batches[0][:, :_CHECKED_TOKENS]
        want = _run(model, ids)
        # Only float16 has so narrow a range that a power of two rounds its numbers.
        eps = torch.finfo(torch.float16 if want.dtype == torch.float16 else torch.float32).eps
        tolerance = 4 * eps * want.abs().max().item()
        for link in tqdm(links, "Smoothing", disable=not progress):
            changes = list(link.changes(strength))
            originals, is_same = [weight.clone() for weight, _ in changes], False
            try:
                for weight, factors in changes:
                    weight.mul_(factors)
                is_same = torch.allclose(_run(model, ids), want, rtol=0, atol=tolerance)
            finally:
                for (weight, _), original in zip(changes, originals, strict=True):
                    if not is_same:
                        weight.copy_(original)
            smoothed |= link.readers.keys() if is_same else set()
    return smoothed
