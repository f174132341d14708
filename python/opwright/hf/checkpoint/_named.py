"""A model as the commands name it: a folder or a name on the hub, float or quantized."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from huggingface_hub import is_offline_mode

from opwright.hf.checkpoint import _schemes
from opwright.hf.checkpoint._contents import Contents
from opwright.hf.checkpoint._files import ADAPTER_CONFIG, CONFIG, SETTINGS_FILES, Files, read_json
from opwright.hf.checkpoint._float_files import float_tensors
from opwright.hf.checkpoint._float_source import FloatSource
from opwright.hf.checkpoint._folder import check_is_at_top, is_embedder
from opwright.hf.checkpoint._load import load
from opwright.hf.checkpoint._pretrained import blaming, read_config, stored_class
from opwright.hf.quantize import _memory

_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt"
_PROCESSORS_TEMPLATE = "chat_template.json"  # of models for images; a tokenizer does not read it


class Named:
    """Making one reads the config, and no weights."""

    def __init__(
        self, name: str, revision: str | None = None, trust_remote_code: bool = False
    ) -> None:
        if revision and os.path.isdir(name):
            raise ValueError(f"--revision is for a model on the hub, and {name} is a folder")
        self.name, self._trust = name, {"trust_remote_code": trust_remote_code}
        self.files = files = Files(name, {"revision": revision} if revision else {})
        files.check_is_no_adapter()
        check_is_at_top(files)
        if not revision and not os.path.isdir(name) and not files.find(CONFIG):
            where = "in the cache (offline mode is on)" if is_offline_mode() else "on the hub"
            raise ValueError(f"{name}: no such folder, and no model with a {CONFIG} {where}")
        described = _schemes.found_in(read_json(files.need(CONFIG)))
        self.is_quantized = bool(described or any(map(files.find, SETTINGS_FILES)))
        if not self.is_quantized and files.find(ADAPTER_CONFIG):
            raise ValueError(f"{name} holds an adapter; merge it into the model first")
        # The headers of a quantized checkpoint do not show the shapes of its matrices.
        self._contents = Contents(files) if self.is_quantized else None
        with _naming_the_option(name):
            self.config, self.model_class = read_config(
                files, trust_remote_code, self._contents.tensors if self._contents else None
            )
        if not self.is_quantized and is_embedder(files):  # `read_config` does not look into pickles
            tensors = float_tensors(files, self.config)
            self.model_class = stored_class(self.model_class, self.config, files, tensors)

    @property
    def scheme(self) -> str | None:
        """What `accelerate` would call the form in which it is stored, if it has a word."""
        schemes = self._contents.format.schemes if self._contents else []
        if schemes and all(scheme.is_w8a8 for scheme in schemes):
            return "w8a8"
        return "w4a8" if any(scheme.bits == 4 for scheme in schemes) else None

    def tokenizer(self, user: str) -> Any:
        """`user` is the command or the option that needs it."""
        if not any(map(self.files.find, _TOKENIZER_FILES)):
            raise ValueError(f"{self.name} has no tokenizer, which {user} needs")
        with _naming_the_option(self.name), blaming(f"{self.name}: its tokenizer"):
            auto = transformers.AutoTokenizer
            tokenizer = auto.from_pretrained(self.name, **self._trust, **self.files.options)
        # Without its files, transformers makes one of the added tokens and at most a space.
        added = getattr(tokenizer, "added_tokens_decoder", ())
        if len(tokenizer) <= len(added) + 1 and not self.files.find("tokenizer.json"):
            raise ValueError(f"{self.name}: its tokenizer lacks a vocabulary, as in tokenizer.json")
        if not tokenizer.chat_template and (path := self.files.find(_PROCESSORS_TEMPLATE)):
            tokenizer.chat_template = read_json(path).get("chat_template")
        return tokenizer

    def model(self, dtype: str | torch.dtype = "auto", *, in_memory: bool = True) -> Any:
        """A quantized model comes accelerated. A float one may have deferred matrices."""
        if self.is_quantized:
            return load(self.name, dtype=dtype, **self._trust, **self.files.options)
        config = copy.deepcopy(self.config)  # which quantizing will change
        stored = self.files, config, self.model_class, float_tensors(self.files, config)
        dtype = str(dtype).removeprefix("torch.")
        return FloatSource(*stored, dtype=dtype, in_memory=in_memory).model


@contextmanager
def _naming_the_option(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "trust_remote_code=True" not in str(error):
            raise
        raise ValueError(
            f"{name} needs Python code of its own; read it, then give --trust-remote-code"
        ) from None


@contextmanager
def blaming_model(name: str) -> Iterator[None]:
    """Our refusals name their cause already, but the model's code may fail in any way."""
    try:
        yield
    except ValueError:
        raise
    except Exception as error:
        if _memory.is_exhausted(error):
            raise MemoryError from None
        with blaming(name):
            raise


@contextmanager
def without_their_bars() -> Iterator[None]:
    """transformers would show the loading of nothing, and the saving of each piece."""
    hook = transformers.logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)
