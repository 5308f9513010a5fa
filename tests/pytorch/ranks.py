"""Ends a process that a test has started as one rank of a Gloo group."""

import os

import torch


def leave():
    """Exit without shutting Python down.

    PyTorch often keeps Gloo's threads alive after the group is destroyed. If one of them frees a tensor during the
    shutdown, the process aborts, with or without Anfold.
    """
    torch.distributed.destroy_process_group()
    os._exit(0)
