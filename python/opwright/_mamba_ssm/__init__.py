"""The functions of `mamba_ssm` that are several ops. Like ops, they take arrays or tensors."""
