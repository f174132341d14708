"""Reading and writing quantized checkpoints. Private."""
