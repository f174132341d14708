"""`evaluate`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from transformers import PreTrainedModel

from opwright.hf._progress import shown
from opwright.hf._summary import bytes_of
from opwright.hf.checkpoint._format import is_quantized
from opwright.hf.evaluation import _shares
from opwright.hf.evaluation._advice import Part, Parts
from opwright.hf.evaluation._distance import Distance
from opwright.hf.evaluation._evaluation import Evaluation
from opwright.hf.evaluation._speed import speeds_of
from opwright.hf.evaluation._task import Task, Text, check_reads_text, task_for
from opwright.hf.quantize._calibration import evaluating

_LAYERS, _ROLES = 6, 3  # how many are listed


def evaluate(
    model: Any,
    reference: Any,
    tokenizer: Any,
    text: Text = None,
    *,
    max_tokens: int = 2048,
    progress: bool = False,
) -> Evaluation:
    """Measures what quantizing has cost, and which layers cost most. Neither model changes.

    Args:
        model: A quantized transformers model that reads text.
        reference: Its float form, as another object. With None, only the perplexity, the size and
            the speeds are measured.
        text: The text itself, or the `Path` of a UTF-8 file. By default, one that comes with
            Opwright.
        max_tokens: How much of the text is read.
        progress: Whether to show progress bars.
    """
    for name, given in ("model", model), ("reference", model if reference is None else reference):
        if not isinstance(given, PreTrainedModel):
            kind = type(given).__name__
            raise TypeError(f"evaluate: `{name}` must be a transformers model, got {kind}")
    if reference is model:
        raise ValueError("evaluate: `accelerate` works in place, so load `reference` separately")
    if reference is not None and any(map(is_quantized, reference.modules())):
        raise ValueError("evaluate: `reference` is quantized; it must be the float model")
    if max_tokens < 2:
        raise ValueError(f"evaluate: `max_tokens` must be at least 2, got {max_tokens}")
    check_reads_text(type(model))
    task = task_for(type(model), model.config, tokenizer, text, max_tokens)
    return evaluate_on(task, model, reference, progress)


def evaluate_on(task: Task, model: Any, reference: Any, progress: bool) -> Evaluation:
    with ExitStack() as modes:
        for each in (model,) if reference is None else (model, reference):
            modes.enter_context(evaluating(each))
        if reference is None:
            [distance] = _distances([model], None, task, progress)
            result = summed_up(distance, task)
            result.why_unranked = "the float model was not given"
            [(result.prompt_speed, result.speed)] = speeds_of([model], task, progress)
        else:
            _check_are_alike(model, reference)
            result = _compared(model, reference, task, progress)
            ours, theirs = speeds_of([model, reference], task, progress)
            result.prompt_speed, result.speed = ours
            result.float_prompt_speed, result.float_speed = theirs
            result.float_bytes = bytes_of(reference)
    result.bytes = bytes_of(model)
    return result


def summed_up(distance: Distance, task: Task) -> Evaluation:
    names = "kl", "top1", "cosine", "least_cosine", "perplexity", "float_perplexity"
    tokens = sum(map(len, task.windows()))
    return Evaluation(tokens, **{name: getattr(distance, name) for name in names})


def _check_are_alike(model: Any, reference: Any) -> None:
    def outline(one: Any) -> str:
        config = one.config.get_text_config()
        names = "num_hidden_layers", "hidden_size", "vocab_size"
        sizes = (f"{name} {getattr(config, name)}" for name in names if hasattr(config, name))
        return f"a {type(one).__name__} with {', '.join(sizes)}"

    if outline(model) != outline(reference):
        raise ValueError(f"the model is {outline(model)}, but the reference {outline(reference)}")


def _compared(model: Any, reference: Any, task: Task, progress: bool) -> Evaluation:
    """The layers are ranked first, so that one pass of the reference also judges the advice."""
    try:
        twins = _shares.twins_of(model, reference)
        shares = _shares.shares_of(model, reference, twins, task, progress)
    except _shares.UnrankableError as reason:
        result = summed_up(_distances([model], reference, task, progress)[0], task)
        result.why_unranked = str(reason)
        return result
    parts = Parts(model, reference, twins, shares)
    advised = parts.model_without(skipped := parts.to_skip())
    distance, with_skip = _distances([model, advised], reference, task, progress)
    result = summed_up(distance, task)
    result.layers, result.roles = _listed(parts.layers[:_LAYERS]), _listed(parts.roles[:_ROLES])
    if with_skip.loss < distance.loss:
        result.skip = [entry for part in skipped for entry in part.entries]
        result.kl_with_skip, result.cosine_with_skip = with_skip.kl, with_skip.cosine
        result.bytes_with_skip = bytes_of(advised)
    return result


def _listed(parts: list[Part]) -> dict[str, float]:
    return {",".join(part.entries): part.share for part in parts if part.share > 0}


def _distances(models: list[Any], reference: Any, task: Task, progress: bool) -> list[Distance]:
    """It holds the logits of one window, for the reference and one model."""
    distances = [Distance() for _ in models]
    for window in shown(task.windows(), "Evaluating", "window", progress):
        want = None if reference is None else task.run(reference, window)
        for model, distance in zip(models, distances, strict=True):
            distance.add(want, task.run(model, window), task.following(window))
        del want
    return distances
