"""Training one model in several processes."""

from anfold.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
