"""The CUDA back end beside PyTorch and the card's ceilings."""
