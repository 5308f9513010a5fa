"""The flags and queries of PyTorch's accelerator libraries, which scripts use whatever their device."""

from anfold.backends import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
