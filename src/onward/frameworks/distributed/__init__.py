"""Several processes, on PyTorch's own engine."""
