"""The forms in which checkpoints store a quantized matrix. A reader turns each into `Groups`."""
