"""What quantizing has cost a model: `evaluate` and `opwright eval`."""
