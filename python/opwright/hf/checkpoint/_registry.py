"""`register` and `unregister`: our entries in transformers' registry of quantizers.

For each `quant_method` it has a class of configs and one of quantizers. Ours choose at each call of
`from_pretrained`, and hand what we do not run to the classes that they replaced.
"""

from __future__ import annotations

import os
import warnings
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from opwright._printable import printable
from opwright.hf import _private as transformers_private
from opwright.hf._private import QUANTIZATION_CONFIG_CLASSES, QUANTIZER_CLASSES, LoadingCall
from opwright.hf.checkpoint import _schemes
from opwright.hf.checkpoint._contents import description_of, weights_file_of
from opwright.hf.checkpoint._files import DOWNLOADING, Files
from opwright.hf.checkpoint._plan import check_can_load
from opwright.hf.checkpoint._quantizer import Checkpoint, Quantizer

_TAKES_NO_CONFIG = "Opwright takes no `quantization_config`"
_ONLY_SAFETENSORS = "Opwright reads only safetensors files"


def register() -> AbstractContextManager[object]:
    """Makes `from_pretrained` open quantized checkpoints as `load` does, until `unregister`.

    So do `pipeline`, `SentenceTransformer` and whatever else calls it. A call for a GPU, with a
    `quantization_config`, or on a format that we do not run still goes to transformers' quantizer.

    Returns:
        A context manager, for `with register():`, that undoes this call at its end.
    """
    check_can_load()
    transformers_private.REGISTERING.check()
    undo = ExitStack()
    for table in _CONFIGS, _QUANTIZERS:
        for method in _schemes.METHODS:
            if table.take(method):
                undo.callback(table.give_back, method)
    return undo


def unregister() -> None:
    """Undoes `register`, however often it was called. Models that are open stay as they are."""
    transformers_private.REGISTERING.check()
    for table in _CONFIGS, _QUANTIZERS:
        for method in _schemes.METHODS:
            table.give_back(method)


class _Table:
    """One of the registry's two."""

    def __init__(self, entries: dict[str, Any], ours: type) -> None:
        self._entries, self._ours = entries, ours
        self._originals: dict[str, Any] = {}  # None where there was no entry

    def take(self, method: str) -> bool:
        """Whether the entry was not ours yet."""
        if (original := self._entries.get(method)) is self._ours:
            return False
        self._originals[method], self._entries[method] = original, self._ours
        return True

    def give_back(self, method: str) -> None:
        """An entry that another library has put there since is its own to remove."""
        if self._entries.get(method) is not self._ours:
            return
        if original := self._originals[method]:
            self._entries[method] = original
        else:
            del self._entries[method]

    def original(self, method: str, why_not_ours: str) -> Any:
        if original := self._originals[method]:
            return original
        raise ValueError(f"transformers has no quantizer for {method!r}, and {why_not_ours}")


class _ChoosingConfig(QuantizationConfigMixin):
    @classmethod
    def from_dict(cls, config_dict: Any, *args: Any, **kwargs: Any) -> Any:
        method, call = config_dict["quant_method"], transformers_private.loading_call()
        if call is None:
            original = _CONFIGS.original(method, "Opwright serves only from_pretrained")
        elif reason := _other_request(call):
            original = _CONFIGS.original(method, reason)
        elif reason := _other_format(call):
            original = _CONFIGS.original(method, reason)
            source = call.pretrained_model_name_or_path
            warnings.warn(f"{source}: left to transformers, since {reason}", stacklevel=1)
        else:
            return Checkpoint(method)
        return original.from_dict(config_dict, *args, **kwargs)


class _ChoosingQuantizer(HfQuantizer):
    def __new__(cls, config: Any, **options: Any) -> Any:
        if isinstance(config, Checkpoint) and (call := transformers_private.loading_call()):
            return Quantizer(config, _files_of(call), call)
        return _QUANTIZERS.original(config.quant_method, _TAKES_NO_CONFIG)(config, **options)


_CONFIGS = _Table(QUANTIZATION_CONFIG_CLASSES, _ChoosingConfig)
_QUANTIZERS = _Table(QUANTIZER_CLASSES, _ChoosingQuantizer)


def _files_of(call: LoadingCall) -> Files:
    options = {name: call.download_kwargs[name] for name in (*DOWNLOADING, "proxies")}
    return Files(os.fspath(call.pretrained_model_name_or_path), options)


def _other_request(call: LoadingCall) -> str | None:
    """What the caller asks for that we do not do."""
    if call.quantization_config is not None:
        return _TAKES_NO_CONFIG
    if call.distributed_config is not None or not _is_cpu(call.device_map):
        return "Opwright opens a checkpoint on the CPU alone"
    if call.pretrained_model_name_or_path is None or call.use_safetensors is False:
        return _ONLY_SAFETENSORS
    return None


def _is_cpu(device_map: dict[str, Any] | str | None) -> bool:
    if isinstance(device_map, str):  # "auto" or the like
        return not torch.accelerator.is_available()
    return all(str(device).partition(":")[0] == "cpu" for device in (device_map or {}).values())


def _other_format(call: LoadingCall) -> str | None:
    """Why the checkpoint is none of those that we run. One that is, but is damaged, is refused."""
    files = _files_of(call)
    _, description = description_of(files)
    try:
        _schemes.format_of(description)
    except ValueError as reason:
        return printable(str(reason), 1000)
    name = weights_file_of(files, description, call.variant)
    is_stored = files.find(name) if name else files.has_safetensors()
    return None if is_stored else _ONLY_SAFETENSORS
