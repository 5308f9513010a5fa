"""The functions that carry PyTorch's names, by family."""
