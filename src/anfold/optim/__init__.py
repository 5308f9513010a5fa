"""Optimisers, and in `lr_scheduler` the schedules of their rates."""

from anfold.optim import lr_scheduler, swa_utils
from anfold.optim._adaptive import Adadelta, RAdam
from anfold.optim._first_order import SGD, Adagrad, Adam, AdamW, RMSprop
from anfold.optim._lbfgs import LBFGS
from anfold.optim.optimizer import Optimizer

__all__ = [
    "LBFGS", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RAdam", "RMSprop", "lr_scheduler",
    "swa_utils",
]  # fmt: skip
