"""Layers, losses and the `Module` that models are built from."""

from anfold.nn import functional as functional
from anfold.nn import init as init
from anfold.nn import parallel as parallel
from anfold.nn import utils as utils
from anfold.nn.modules import *  # noqa: F403
from anfold.nn.parameter import *  # noqa: F403
