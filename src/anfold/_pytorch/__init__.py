"""PyTorch's own tensors, models and optimisers under `jit`. No other package imports `torch`."""
