"""Reading and writing int8 checkpoints in the format of compressed-tensors. Private."""
