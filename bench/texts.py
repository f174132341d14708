"""What the models' accuracy is measured on."""

from __future__ import annotations

import argparse
import inspect
import json
import subprocess
import tempfile
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from bench import install
from bench.cache import CACHE
from opwright import _output

_ANSWERER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_QUESTIONS = (
    "Why is the sky blue by day and red at sunset?",
    "Plan a weekend in Lisbon for two people on a small budget.",
    "Write a polite email that asks my landlord to repair the heating.",
    "A train covers 180 km in 2.5 hours. How long does it take for 300 km? Show your steps.",
    "Tell me a story about a lighthouse keeper who is afraid of the dark.",
    "What should I cook if I have lentils, onions and rice?",
    "Explain the difference between a virus and a bacterium to a child.",
    "I have a job interview tomorrow and cannot sleep. Any advice?",
    "What were the main causes of the French Revolution?",
    "How does compound interest work? Give an example.",
    "Compare cats and dogs as pets for someone who travels often.",
    "How do I train for my first run of 10 km?",
)


def news() -> str:
    return "\n\n".join(install.news()[:100])


def other_news() -> str:
    """To calibrate on: stories far from those that are measured."""
    return "\n\n".join(install.news()[200:])


def code() -> str:
    """A module of Python's standard library, from its first class on."""
    source = inspect.getsource(argparse)
    return source[source.index("\nclass ") :]


def _answers() -> list[str]:
    """Sampled once, and kept."""
    path = CACHE / "chat.json"
    if not path.exists():
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(_ANSWERER, padding_side="left")
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(_ANSWERER, dtype="float32")
        prompts = tokenizer.apply_chat_template(
            [[{"role": "user", "content": question}] for question in _QUESTIONS],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        torch.manual_seed(0)
        ids = model.generate(**prompts, max_new_tokens=160, do_sample=True, temperature=0.7)
        new = ids[:, prompts.input_ids.shape[1] :]
        _output.write_text(path, json.dumps(tokenizer.batch_decode(new, skip_special_tokens=True)))
    return list(json.loads(path.read_text()))


def chat(tokenizer: Any) -> str:
    """Questions and a small model's answers, in the tokenizer's chat template if it has one."""
    turns = [
        {"role": role, "content": content}
        for pair in zip(_QUESTIONS, _answers(), strict=True)
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    if tokenizer.chat_template:
        return str(tokenizer.apply_chat_template(turns, tokenize=False))
    return "\n\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in turns)


def spoken(text: str, rate: int) -> Any:
    """The samples of a speech synthesizer that reads the text."""
    subprocess.run(["tools/require.sh", "speech"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "speech.wav"))
        subprocess.run(["espeak-ng", "--stdin", "-w", path], input=text.encode(), check=True)
        with wave.open(path) as sound:
            samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / 2**15
            step = sound.getframerate() / rate
    return np.interp(np.arange(0, len(samples), step), np.arange(len(samples)), samples)
