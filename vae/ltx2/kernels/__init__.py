"""Triton kernels. Each module mirrors a module of torch twins, which is its specification."""
