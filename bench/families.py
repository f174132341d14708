"""Several families of Hugging Face models, with and without `accelerate`."""

from __future__ import annotations

import copy
import gc
import inspect
import multiprocessing
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from bench.table import Table
from bench.timing import race
from opwright import hf

DENSE = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MAMBA = "Mamba-2 130M, random weights"
PROMPT = 256

# Real layer sizes, with seeded random weights.
MAMBA2_130M: dict[str, Any] = {"hidden_size": 768, "num_hidden_layers": 24, "num_heads": 24}
MAMBA2_130M |= {"n_groups": 1, "vocab_size": 50288, "tie_word_embeddings": True}
DEEPSEEK_V4: dict[str, Any] = {"num_hidden_layers": 2, "n_routed_experts": 8, "vocab_size": 4096}
DEEPSEEK_V4 |= {"mlp_layer_types": ["moe"] * 2, "num_experts_per_tok": 2}
DEEPSEEK_V4 |= {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _pretrained(name: str, dtype: torch.dtype = torch.float32) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def seeded(kind: str, sizes: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


# ---- W8A8 ----


def _ours(name: str) -> Any:
    model = _pretrained(name)
    hf.accelerate(model, "w8a8")
    return model


def _dynamic_int8(name: str) -> Any:
    """Of all layers but the head, with a scale per channel. It does not know GPT-2's Conv1D."""
    model = _pretrained(name)
    for place, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = torch.nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight, linear.bias = torch.nn.Parameter(layer.weight.T), layer.bias
            model.set_submodule(place, linear)
    scheme = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
    with warnings.catch_warnings(action="ignore"):
        torch.ao.quantization.quantize_dynamic(model.base_model, scheme, inplace=True)
    return model


FORMS: dict[str, Callable[[str], Any]] = {
    "float32": _pretrained,
    "bfloat16": partial(_pretrained, dtype=torch.bfloat16),
    "PyTorch int8": _dynamic_int8,
    "Opwright": _ours,
}


@torch.no_grad()
def prefill(model: Any, ids: torch.Tensor) -> Any:
    return model(ids, logits_to_keep=1, use_cache=True)


def decoding(model: Any, ids: torch.Tensor) -> Callable[[], object]:
    """A call is one greedy token, after a prompt of 32."""

    def steps() -> Iterator[None]:
        out = prefill(model, ids[:, :32])
        cache = next(value for value in out.values() if isinstance(value, transformers.Cache))
        takes = inspect.signature(model.forward).parameters
        name = next(name for name in ("cache", "cache_params", "past_key_values") if name in takes)
        while True:
            with torch.no_grad():
                out = model(out.logits.argmax(-1), use_cache=True, **{name: cache})
            yield

    return steps().__next__


def _speeds(models: dict[str, Any], ids: torch.Tensor) -> dict[str, tuple[float, ...]]:
    """Tokens a second and the ratio to the first model, of prefill and of decoding."""
    prompts = race(
        {key: partial(prefill, model, ids) for key, model in models.items()}, 0, fewest_rounds=3
    )
    steps = race({key: decoding(model, ids) for key, model in models.items()})
    first = next(iter(models))
    return {
        key: (
            ids.shape[1] / prompts.seconds(key),
            prompts.speedup(key, first),
            1 / steps.seconds(key),
            steps.speedup(key, first),
        )
        for key in models
    }


def _megabytes(name: str, form: str) -> tuple[float, float]:
    """In a fresh process: the peak up to generating, and what stays, beyond the imports."""

    def resident(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    transformers.AutoModelForCausalLM._model_mapping[
        type(transformers.AutoConfig.from_pretrained(name))
    ]
    before = resident("VmRSS")
    model = FORMS[form](name)
    model.generate(torch.arange(8)[None], max_new_tokens=2)
    return resident("VmHWM") - before, resident("VmRSS") - before


def _quantized() -> Table:
    columns = "prefill tokens/s", "prefill ratio", "decoding tokens/s", "decoding ratio"
    table = Table(
        "families-int8",
        f"A prompt of {PROMPT}, with ratios to float32",
        "model",
        "form",
        *columns,
        "peak MB",
        "then MB",
    )
    fresh = multiprocessing.get_context("forkserver")
    fresh.set_forkserver_preload([__name__])
    gc.collect()  # pages of a checkpoint cannot be handed back while another process maps them
    for name in DENSE:
        megabytes = {}
        for form in FORMS:
            with ProcessPoolExecutor(1, fresh) as process:
                megabytes[form] = process.submit(_megabytes, name, form).result()
        speeds = _speeds(
            {form: make(name) for form, make in FORMS.items()}, torch.arange(PROMPT)[None]
        )
        for form in FORMS:
            table.add(name, form, *speeds[form], *megabytes[form])
    return table


# ---- Float models ----


def twins(model: Any) -> dict[str, Any]:
    """The model, and an accelerated one on the same weights."""
    ours = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    hf.accelerate(ours)
    return {"transformers": model, "Opwright": ours}


def _losses(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Of 20 steps. The weights are put back."""
    saved, losses = copy.deepcopy(model.state_dict()), []
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3)
    for row in ids:
        loss = model(row[None], labels=row[None], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    model.eval().load_state_dict(saved)
    return torch.stack(losses)


FLOAT_MODELS: dict[str, Callable[[], Any]] = {
    MAMBA: partial(seeded, "mamba2", MAMBA2_130M),
    MOE: partial(_pretrained, MOE),
    "DeepSeek-V4, 2 layers of 8 experts, random weights": partial(
        seeded, "deepseek_v4", DEEPSEEK_V4
    ),
}


def _float_models() -> Table:
    columns = "prefill tokens/s", "prefill ratio", "decoding tokens/s", "decoding ratio"
    table = Table(
        "families-float",
        "float32 beside transformers",
        "model",
        "prompt",
        *columns,
        "logits differ by",
        "same 16 tokens",
    )
    for name, prompt in [(MAMBA, 4 * PROMPT), *((name, PROMPT) for name in FLOAT_MODELS)]:
        models, ids = twins(FLOAT_MODELS[name]()), torch.randint(4096, (1, prompt))
        want, got = (prefill(model, ids).logits for model in models.values())
        texts = [
            m.generate(ids[:, :8], max_new_tokens=16, do_sample=False) for m in models.values()
        ]
        checks = f"{(got - want).abs().max():.0e}", "yes" if torch.equal(*texts) else "no"
        table.add(name, str(prompt), *_speeds(models, ids)["Opwright"], *checks)
    return table


def _training() -> Table:
    table = Table(
        "families-training",
        "20 steps of clipped SGD on 16 new tokens each, float32",
        "model",
        "first loss",
        "last",
        "losses differ by",
    )
    # transformers would pad each step to a chunk of 256, for the same result.
    short = partial(seeded, "mamba2", MAMBA2_130M | {"chunk_size": 16})
    for name, make in (FLOAT_MODELS | {MAMBA: short}).items():
        ids = torch.randint(4096, (20, 16))
        want, got = (_losses(model, ids) for model in twins(make()).values())
        table.add(name, want[0].item(), want[-1].item(), f"{(got - want).abs().max():.0e}")
    return table


def compare() -> Iterator[Table]:
    yield _quantized()
    yield _float_models()
    yield _training()
