"""The calls that are not simply put off, such as a backward, an optimiser's step or a random draw."""

from anfold._pytorch.handlers import attention, backward, basics, checkpoints, custom, draws, gradients, optimizers

# Each of these registers its handlers when it is imported.
__all__ = ["attention", "backward", "basics", "checkpoints", "custom", "draws", "gradients", "optimizers"]
