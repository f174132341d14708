"""What `load` does, as a quantizer within the caller's own `from_pretrained`."""

from __future__ import annotations

import warnings
from typing import Any

from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from opwright.hf._private import LoadingCall, before_reporting
from opwright.hf.checkpoint import _format
from opwright.hf.checkpoint._contents import Contents
from opwright.hf.checkpoint._files import Files
from opwright.hf.checkpoint._plan import Plan
from opwright.hf.checkpoint._pretrained import blaming, check_report


class Checkpoint(QuantizationConfigMixin):
    """Stands for the `quantization_config` of a checkpoint that we open, while it is loading."""

    def __init__(self, quant_method: Any) -> None:
        self.quant_method = quant_method


class Quantizer(HfQuantizer):
    """It leaves no trace on the model, which is then the one that `load` gives."""

    is_trainable = False

    def __init__(self, config: Checkpoint, files: Files, call: LoadingCall) -> None:
        # The tensors that transformers reads are floats, and must be cast as in a float checkpoint.
        super().__init__(config, pre_quantized=False)
        self._source, self._key_mapping = files.source, call.key_mapping
        self._contents = Contents(files, call.variant)
        _format.remove_from(call.config)
        if self._contents.weights_file and not call.variant:
            call.config.transformers_weights = self._contents.weights_file

    def is_serializable(self) -> bool:
        return False

    def update_device_map(self, device_map: Any) -> None:
        """None, for the CPU: "auto" would go by the float model's size, and offload to disk."""

    def preprocess_model(self, model: Any, dtype: Any = None, **_: Any) -> None:
        with blaming(self._contents.config_file.parent):
            self._plan = Plan(model, self._contents, self._key_mapping)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        before_reporting(model, lambda report: self._check(model, report))

    def _check(self, model: Any, report: dict[str, Any]) -> None:
        """Only another class's head or pooler may be new. transformers logs those."""
        plan = self._plan
        plan.correct(model, report)
        base = "" if model.base_model is model else f"{model.base_model_prefix}."
        missing = {
            key
            for key in report["missing_keys"]
            if plan.is_own_class or (key.startswith(base) and not key.startswith(f"{base}pooler."))
        }
        # Under a quantizer, older versions of transformers load a tensor of any shape.
        mismatched = {
            (name, tensor.shape, self._shapes[name])
            for name, tensor in model.state_dict().items()
            if tensor.shape != self._shapes.get(name, tensor.shape)
        }
        faults = {"missing_keys": missing, "mismatched_keys": mismatched, "unexpected_keys": ()}
        check_report(faults, self._contents.place, plan.renaming.parts)

    def postprocess_model(self, model: Any, **_: Any) -> None:
        del model.hf_quantizer
        for words in self._plan.finish(model):
            warnings.warn(f"{self._source}: {words}", stacklevel=3)
