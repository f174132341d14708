"""Opwright beside its peers. `make compare` runs it; docs/performance.md gives the method."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports its use to its maker
