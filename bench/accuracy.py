"""What `accelerate(model, "w8a8")` costs real models, beside the noise of bfloat16 itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench import texts
from bench.table import Table
from opwright import hf
from opwright.hf.evaluation._distance import Distance, Outputs, divergences
from opwright.hf.layers import _experts
from opwright.nn import QuantLinear, _quant_linear

GPT2 = "openai-community/gpt2"
LANGUAGE_MODELS = (
    *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    GPT2,
)
WINDOW, WINDOWS = 512, 3

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class _WideProducts(TorchFunctionMode):
    """bfloat16 products as float32 ones that are rounded once. That is what they compute anyway,
    but PyTorch's own take many times as long on CPUs without bfloat16 instructions."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in (torch.nn.functional.linear, torch.addmm):
            return function(*args, **kwargs or {})
        wide = (tensor if tensor is None else tensor.float() for tensor in args)
        return function(*wide, **kwargs or {}).to(args[0].dtype)


@contextmanager
def _a_scale_per_token(model: torch.nn.Module) -> Iterator[None]:
    """A program has its blocks recorded, so hooks make the model run module by module."""
    with ExitStack() as stack:
        for home in _quant_linear, _experts:
            stack.enter_context(mock.patch.object(home, "block_size_for", return_value=None))
        for module in model.modules():
            if isinstance(module, QuantLinear):
                stack.enter_context(module.register_forward_pre_hook(lambda *_: None))
        yield


def _divergence(want: Tensor, got: Tensor) -> float:
    """The mean KL divergence, from log-probabilities."""
    return divergences(want, got).mean().item()


# ---- Language models ----


def _pretrained(name: str, dtype: torch.dtype) -> Any:
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(name, dtype=dtype, experts_implementation="eager")


def windows_of(name: str) -> dict[str, Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    kinds = {"news": texts.news(), "code": texts.code(), "chat": texts.chat(tokenizer)}
    return {
        kind: torch.tensor(tokenizer(text).input_ids[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)
        for kind, text in kinds.items()
    }


@torch.no_grad()
def predictions(model: Any, windows: Tensor) -> Tensor:
    """Log-probabilities for the second half of each window."""
    logits = [model(row[None, :-1], logits_to_keep=WINDOW // 2).logits[0] for row in windows]
    return torch.cat(logits).float().log_softmax(-1)


def float_predictions(
    name: str, dtype: torch.dtype, windows: dict[str, Tensor]
) -> dict[str, Tensor]:
    model = _pretrained(name, dtype)
    with _WideProducts():
        return {kind: predictions(model, rows) for kind, rows in windows.items()}


def distances(want: Tensor, got: Tensor, windows: Tensor) -> tuple[str, str, str]:
    """KL divergence, the change of perplexity, and how many top tokens stay."""
    distance = Distance()
    distance.add(Outputs(want), Outputs(got), windows[:, WINDOW // 2 :].flatten())
    assert distance.perplexity
    assert distance.float_perplexity
    change = distance.perplexity / distance.float_perplexity - 1
    return f"{distance.kl:.4f}", f"{change:+.1%}", f"{distance.top1:.1%}"


def _language_models() -> Table:
    table = Table(
        "accuracy",
        "Distance from the float model, without calibration",
        *("model", "dtype", "head", "text", "KL", "perplexity", "same top token"),
        *("KL, scale per token", "KL of bfloat16"),
    )
    for name in LANGUAGE_MODELS:
        windows = windows_of(name)
        floats = {d: float_predictions(name, d, windows) for d in (torch.float32, torch.bfloat16)}
        for dtype in floats if name == GPT2 else [torch.bfloat16]:
            model = _pretrained(name, dtype)
            hf.accelerate(model, "w8a8")
            head = "int8" if isinstance(model.lm_head, QuantLinear) else "float"
            for kind, rows in windows.items():
                want, per_token = floats[dtype][kind], ""
                if kind == "news":
                    with _a_scale_per_token(model):
                        per_token = f"{_divergence(want, predictions(model, rows)):.4f}"
                noise = _divergence(floats[torch.float32][kind], floats[torch.bfloat16][kind])
                labels = name.rpartition("/")[2], str(dtype).removeprefix("torch."), head, kind
                figures = distances(want, predictions(model, rows), rows)
                table.add(*labels, *figures, per_token, f"{noise:.4f}")
    return table


# ---- Other kinds of model ----

_Inputs = list[dict[str, Tensor]]


def _stories(name: str, prefix: str = "") -> list[Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [
        tokenizer(prefix + story, truncation=True, max_length=128, return_tensors="pt").input_ids
        for story in texts.news().split("\n\n")[:8]
    ]


def _masked_stories(name: str, model: Any) -> _Inputs:
    mask = transformers.AutoTokenizer.from_pretrained(name).mask_token_id
    return [
        {"input_ids": ids.masked_fill(torch.arange(ids.shape[1]) % 7 == 3, mask)}
        for ids in _stories(name)
    ]


def _with_own_answers(model: Any, inputs: _Inputs) -> _Inputs:
    def answer(one: dict[str, Tensor]) -> Any:
        return model.generate(**one, max_new_tokens=48, return_dict_in_generate=True).sequences

    return [one | {"decoder_input_ids": answer(one)} for one in inputs]


def _summaries(name: str, model: Any) -> _Inputs:
    return _with_own_answers(model, [{"input_ids": ids} for ids in _stories(name, "summarize: ")])


def _transcripts(name: str, model: Any) -> _Inputs:
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    rate = extract.sampling_rate
    clips = (texts.spoken(story[:200], rate) for story in texts.news().split("\n\n")[:6])
    features = (extract(clip, sampling_rate=rate, return_tensors="pt") for clip in clips)
    return _with_own_answers(model, [dict(one) for one in features])


OTHER_MODELS: dict[str, tuple[Any, Callable[[str, Any], _Inputs]]] = {
    "openai/whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, _transcripts),
    "google-t5/t5-small": (transformers.AutoModelForSeq2SeqLM, _summaries),
    "google-bert/bert-base-uncased": (transformers.AutoModelForMaskedLM, _masked_stories),
}


@torch.no_grad()
def _outputs(model: Any, inputs: _Inputs) -> Tensor:
    return torch.cat([model(**one).logits[0] for one in inputs]).log_softmax(-1)


def _other_models() -> Table:
    table = Table(
        "accuracy-others", "KL divergence from float32", "model", "KL", "KL, scale per token"
    )
    for name, (auto, inputs_for) in OTHER_MODELS.items():
        model = auto.from_pretrained(name, dtype=torch.float32)
        inputs = inputs_for(name, model)
        want = _outputs(model, inputs)
        hf.accelerate(model, "w8a8")
        with _a_scale_per_token(model):
            per_token = _divergence(want, _outputs(model, inputs))
        table.add(name, f"{_divergence(want, _outputs(model, inputs)):.4f}", f"{per_token:.4f}")
    return table


def compare() -> Iterator[Table]:
    yield _language_models()
    yield _other_models()
