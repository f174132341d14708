"""llama.cpp as a peer. Its processes import this package, so it must not import torch."""
