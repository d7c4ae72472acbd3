"""Triton kernels for every NVIDIA and AMD target."""
