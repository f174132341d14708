"""Turns the `calibration` argument into batches of the model's inputs."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationMixin

Sample = str | os.PathLike[str] | Tensor | Mapping[str, Any]

_WINDOW = 512  # the most tokens in a call
_MIN_TOKENS = 32  # of text; fewer say little about a channel's range
_DECODED_TOKENS = 32  # for an encoder-decoder whose inputs come without the decoder's


@dataclass
class Batch:
    """The arguments of one call."""

    args: tuple[Tensor, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def main(self) -> Tensor:
        """The token ids, or else the first tensor."""
        values = self.kwargs.get("input_ids"), *self.args, *self.kwargs.values()
        return next(value for value in values if isinstance(value, Tensor))

    @property
    def tokens(self) -> int:
        """Not counting padding. 0 if the input is not token ids."""
        if self.main.dtype not in (torch.int32, torch.int64):
            return 0
        mask = self.kwargs.get("attention_mask")
        is_padded = isinstance(mask, Tensor) and mask.shape == self.main.shape
        return int(
            self.kwargs["attention_mask"].count_nonzero() if is_padded else self.main.numel()
        )

    def run(self, model: torch.nn.Module) -> Any:
        """A model that draws random numbers gets the same ones at each call."""
        with torch.random.fork_rng(devices=[]):
            return model(*self.args, **self.kwargs)


def describe(batches: list[Batch]) -> str:
    tokens = sum(batch.tokens for batch in batches)
    others = sum(len(batch.main) for batch in batches if not batch.tokens)
    counts = {"token": tokens, "input": others}
    return " and ".join(f"{n} {noun}{'s' * (n > 1)}" for noun, n in counts.items() if n)


def read_text(path: str | os.PathLike[str], most: int = -1) -> str:
    """Up to `most` characters of a file, which is UTF-8 with or without a byte order mark."""
    advice = "it is not UTF-8 text; save it as UTF-8"
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(most)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: {advice} ({error.reason} at byte {error.start})") from None
    if "\0" in text:  # valid UTF-8, but what UTF-16 and binary files are full of
        raise ValueError(f"{path}: {advice} (it holds NUL bytes)")
    if not text.strip():
        raise ValueError(f"{path}: it has no text")
    return text


def batches_of(model: Any, calibration: Sample | Iterable[Sample], tokenizer: Any) -> list[Batch]:
    """Raises for all bad input that shows without running the model."""
    is_one = isinstance(calibration, (str, bytes, Tensor, np.ndarray, Mapping))
    samples: Any = [calibration] if is_one or not isinstance(calibration, Iterable) else calibration
    texts, batches = [], []
    for sample in samples:
        if isinstance(sample, os.PathLike):
            texts.append(read_text(sample))
        elif isinstance(sample, str):
            if os.path.isfile(sample):
                raise ValueError(
                    f"accelerate: a string in `calibration` is the text itself; "
                    f"to read that file, pass Path({sample!r})"
                )
            texts.append(sample)
        elif isinstance(sample, (Tensor, np.ndarray)):
            batches += _from_tensor(model, _as_input(model, sample))
        elif isinstance(sample, Mapping):
            batches.append(_from_mapping(model, sample))
        else:
            raise TypeError(
                "accelerate: `calibration` takes text, a Path, a tensor, a dict of the model's "
                f"inputs, or several of these; got {type(sample).__name__}"
            )
    batches += _from_texts(model, texts, tokenizer) if texts else []
    batches = [batch for batch in batches if batch.main.numel()]
    if not batches:
        raise ValueError("accelerate: `calibration` is empty")
    return batches


def _main_input(model: Any) -> str | None:
    """None for a module that is not one of transformers' models."""
    return getattr(model, "main_input_name", None)


def _as_input(model: Any, value: Any) -> Any:
    """Processors give float32, whatever the dtype of the model."""
    value = torch.tensor(value) if isinstance(value, np.ndarray) else value
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
    return value.to(next(dtypes, value.dtype))


def _from_tensor(model: Any, tensor: Tensor) -> list[Batch]:
    main, has_ids = _main_input(model), not tensor.is_floating_point() and tensor.ndim in (1, 2)
    if main in ("input_ids", None) and has_ids:
        return _windows(model, torch.atleast_2d(tensor).long())
    if main == "input_ids":
        raise ValueError("accelerate: a `calibration` tensor must be token ids [rows, tokens]")
    return [Batch(kwargs={main: tensor}) if main else Batch((tensor,))]


def _from_mapping(model: Any, inputs: Mapping[str, Any]) -> Batch:
    kwargs = {name: _as_input(model, value) for name, value in inputs.items()}
    if not any(isinstance(value, Tensor) for value in kwargs.values()):
        raise TypeError(
            "accelerate: a dict in `calibration` must hold the model's inputs as tensors; "
            'a tokenizer or processor gives those with return_tensors="pt"'
        )
    return Batch(kwargs=kwargs)


def _from_texts(model: Any, texts: list[str], tokenizer: Any) -> list[Batch]:
    if (main := _main_input(model)) not in ("input_ids", None):
        raise ValueError(f"accelerate: the model takes `{main}`, so `calibration` cannot be text")
    tokenizer = _tokenizer_of(model) if tokenizer is None else tokenizer
    rows = [tokenizer(text, verbose=False)["input_ids"] for text in texts if text.strip()]
    if (count := sum(map(len, rows))) < _MIN_TOKENS:
        raise ValueError(
            f"accelerate: the text is too short to calibrate on: {count} tokens, where "
            f"`calibration` needs {_MIN_TOKENS} and a few thousand serve best. "
            "A file is given as a Path"
        )
    return _windows(model, map(torch.tensor, rows))


def _tokenizer_of(model: Any) -> Any:
    source = getattr(model, "name_or_path", "")
    try:
        if source:
            return AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError):
        pass
    raise ValueError("accelerate: no tokenizer was saved with the model; pass `tokenizer`")


def _windows(model: Any, rows: Iterable[Tensor]) -> list[Batch]:
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0
    longest = positions if 0 < positions < _WINDOW else _WINDOW  # XLNet's is -1
    return [Batch((piece[None],)) for row in rows for piece in row.split(longest)]


def add_decoder_inputs(model: Any, batch: Batch) -> None:
    """For an encoder-decoder. Text is its own decoder input. For speech or an image, the model
    generates it."""
    given = batch.kwargs.keys() & {"decoder_input_ids", "decoder_inputs_embeds", "labels"}
    config = getattr(model, "config", None)
    if given or not getattr(config, "is_encoder_decoder", False):
        return
    if "decoder_input_ids" not in inspect.signature(model.forward).parameters:
        return
    if batch.tokens:
        ids = batch.main
    elif isinstance(model, GenerationMixin):
        # Not the model's own `generate`: Whisper's drops the tokens that start the sequence.
        greedy: Any = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": False}
        ids = GenerationMixin.generate(
            model, *batch.args, **batch.kwargs, **greedy, max_new_tokens=_DECODED_TOKENS
        )
    else:
        ids = torch.full((len(batch.main), 1), model.config.decoder_start_token_id)
    batch.kwargs["decoder_input_ids"] = ids


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as modes, torch.inference_mode(False), torch.no_grad():
        for module in model.modules():
            modes.callback(setattr, module, "training", module.training)
        model.eval()
        yield
