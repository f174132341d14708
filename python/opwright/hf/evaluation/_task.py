"""How a model is run on text, by its kind, and the windows into which the text is cut."""

from __future__ import annotations

import inspect
import os
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from opwright.hf.chat._writer import CHARACTERS_PER_TOKEN, context_of
from opwright.hf.evaluation._distance import Outputs, chunks_of
from opwright.hf.quantize._calibration import read_text

Text = str | os.PathLike[str] | None

_MOST_CHARACTERS = 1 << 28  # Python reserves memory for as many as it is asked to read
_FEWEST_TOKENS = 2  # one to read, and one to predict


class Task:
    """A decoder predicts each token of a window from those before it."""

    window = 512  # the most tokens in one call, special ones included

    def __init__(self, config: Any, tokenizer: Any, text: Text, max_tokens: int) -> None:
        self._tokens = _tokens_of(text, tokenizer, max_tokens)
        self._opening, self._closing = _special_tokens_of(tokenizer)
        limits = self.window, context_of(config), tokenizer.model_max_length
        self.window = min(filter(None, limits))

    def __len__(self) -> int:
        return len(self._tokens)

    def windows(self, most: int | None = None) -> list[list[int]]:
        """Without their special tokens."""
        size = min(most or self.window, self.window) - len(self._opening + self._closing)
        pieces = (self._tokens[first : first + size] for first in range(0, len(self), size))
        return [piece for piece in pieces if len(piece) >= _FEWEST_TOKENS]

    def prompt(self, window: list[int]) -> list[int]:
        return self._opening + window

    def following(self, window: list[int]) -> Tensor | None:
        """The right token for each row of the logits."""
        return torch.tensor(self.prompt(window)[1:])

    def run(self, model: Any, window: list[int]) -> Outputs:
        outputs = self._run(model, window)
        logits, embedding = outputs
        # Minus infinity forbids a token, so only a row's greatest logit must be finite.
        tops = [] if logits is None else [logits[rows].amax(-1) for rows in chunks_of(logits)]
        if not all(part.isfinite().all() for part in (*tops, embedding) if part is not None):
            raise ValueError(f"the model's outputs hold NaN or infinity in {model.dtype}")
        return outputs

    def _run(self, model: Any, window: list[int]) -> Outputs:
        return Outputs(_call(model, self.prompt(window)[:-1]).logits[0])


class Seq2SeqTask(Task):
    """An encoder-decoder reads the first half of a window, and predicts the second."""

    window = 128

    def prompt(self, window: list[int]) -> list[int]:
        return self._opening + window[: len(window) // 2] + self._closing

    def following(self, window: list[int]) -> Tensor:
        return torch.tensor(self._opening + window[len(window) // 2 :])

    def _run(self, model: Any, window: list[int]) -> Outputs:
        labels = self.following(window)[None]
        return Outputs(_call(model, self.prompt(window), labels=labels).logits[0])


class EncoderTask(Task):
    """An encoder embeds a window as the mean of its last hidden states. A classifier also has
    logits. Those of a masked language model say nothing, since no token is masked."""

    window = 64

    def prompt(self, window: list[int]) -> list[int]:
        return self._opening + window + self._closing

    def following(self, window: list[int]) -> None:
        return None

    def _run(self, model: Any, window: list[int]) -> Outputs:
        states = []
        with model.base_model.register_forward_hook(lambda *call: states.append(call[-1][0])):
            logits = _call(model, self.prompt(window)).get("logits")
        is_classifier = logits is not None and model.get_output_embeddings() is None
        classes = logits.flatten(0, -2) if is_classifier and logits.shape[-1] > 1 else None
        return Outputs(classes, states[-1].float().reshape(-1, states[-1].shape[-1]).mean(0))


def task_for(model_class: Any, config: Any, tokenizer: Any, text: Text, max_tokens: int) -> Task:
    kind: type[Task] = EncoderTask
    if model_class.can_generate():
        kind = Seq2SeqTask if config.is_encoder_decoder else Task
    return kind(config, tokenizer, text, max_tokens)


def check_reads_text(model_class: Any) -> None:
    if (main := model_class.main_input_name) != "input_ids":
        raise ValueError(f"a {model_class.__name__} reads `{main}`, and evaluating takes text")


def _call(model: Any, ids: list[int], **options: Any) -> Any:
    if "use_cache" in inspect.signature(model.forward).parameters:
        options["use_cache"] = False
    return model(input_ids=torch.tensor([ids]), return_dict=True, **options)


def _tokens_of(text: Text, tokenizer: Any, most: int) -> list[int]:
    source, characters = "the text", min(most * CHARACTERS_PER_TOKEN, _MOST_CHARACTERS)
    if text is None:
        text = resources.files(__package__).joinpath("text.txt").read_text("utf-8")
    elif isinstance(text, os.PathLike):
        source, text = os.fspath(text), read_text(text, characters)
    elif os.path.isfile(text):
        raise ValueError(f"a string is the text itself; to read that file, pass Path({text!r})")
    encoded = tokenizer(text[:characters].strip(), add_special_tokens=False, verbose=False)
    ids: list[int] = encoded["input_ids"][:most]
    if len(ids) < _FEWEST_TOKENS:
        raise ValueError(f"{source} is too short: evaluating needs {_FEWEST_TOKENS} tokens")
    return ids


def _special_tokens_of(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that it puts before and after a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, is_special = encoded["input_ids"], encoded["special_tokens_mask"]
    own = [index for index, flag in enumerate(is_special) if not flag] or [len(ids)]
    return ids[: own[0]], ids[own[-1] + 1 :]
