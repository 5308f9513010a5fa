"""The `Tensor` handle and the functions that carry PyTorch's names."""
