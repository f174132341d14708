"""Generates text from a prompt, before and after `accelerate`, and prints the speed-up."""

from __future__ import annotations

import argparse
import time
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import opwright


def generate(model: Any, tokenizer: Any, prompt: str, count: int) -> float:
    """Returns the tokens a second."""
    inputs = tokenizer(prompt, return_tensors="pt")
    greedy = {"do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    model.generate(**inputs, max_new_tokens=2, **greedy)  # reads the weights from their file
    start = time.perf_counter()
    ids = model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, **greedy)
    speed = count / (time.perf_counter() - start)
    print(f"{tokenizer.decode(ids[0], skip_special_tokens=True)}\n\n{speed:.1f} tokens a second\n")
    return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The quickest way to learn a language is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate (64)")
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("it needs a prompt, and at least one token to generate")
    try:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    except OSError as error:
        parser.error(str(error))

    before = generate(model, tokenizer, options.prompt, options.tokens)
    print(opwright.hf.accelerate(model, quantize="w8a8"), end="\n\n")
    after = generate(model, tokenizer, options.prompt, options.tokens)
    print(f"Speed-up: {after / before:.2f}x")


if __name__ == "__main__":
    main()
