"""The replacements that run a model's modules on Opwright's kernels. Private."""
