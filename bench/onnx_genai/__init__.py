"""ONNX Runtime GenAI as a peer. Its processes import this package, so it must not import torch."""
