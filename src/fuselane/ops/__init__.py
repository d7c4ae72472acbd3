"""Tensor functions: validation, choice of backend, and the PyTorch twin of each kernel."""
