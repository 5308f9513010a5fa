"""Anfold: a deep-learning training framework and compiler with the interface of PyTorch."""

from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi

from anfold import amp as amp
from anfold import autograd as autograd
from anfold import backends as backends
from anfold import cuda as cuda
from anfold import distributed as distributed
from anfold import linalg as linalg
from anfold import nn as nn
from anfold import optim as optim
from anfold import profiler as profiler
from anfold import random as random
from anfold import special as special
from anfold import testing as testing
from anfold import utils as utils
from anfold._core.frontend.api import *  # noqa: F403
from anfold._core.tracing.api import *  # noqa: F403
from anfold._core.tracing.explaining import explain as explain
from anfold.amp import GradScaler as GradScaler
from anfold.amp import autocast as autocast
from anfold.amp._autocast import get_autocast_dtype as get_autocast_dtype
from anfold.amp._autocast import is_autocast_enabled as is_autocast_enabled
from anfold.cuda import OutOfMemoryError as OutOfMemoryError
from anfold.serialization import *  # noqa: F403

newaxis = None

__version__ = "0.1.0"
