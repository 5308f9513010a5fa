"""Helpers for gradients, parameters and sequences."""

from anfold.nn.utils import rnn as rnn
from anfold.nn.utils.clip_grad import *  # noqa: F403
from anfold.nn.utils.convert_parameters import *  # noqa: F403
