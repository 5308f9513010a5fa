"""Helpers for gradients, parameters and sequences."""

from anfold.nn.utils.clip_grad import *  # noqa: F403
