"""Tells the programs that have a right answer from those that are left out.

PyTorch gives a wrong gradient, without a word, if a tensor that it has saved is changed behind its back, through
`.data` or NumPy. Such a change to a parameter is common, and must have the same effect under Anfold. PyTorch's
documentation warns of a wrong gradient too if a checkpoint's function does something else in its second run, as it does
once a tensor, a flag or a forward hook has changed. PyTorch also refuses to follow a gradient past some writes to views
and past `detach_`, where Anfold may be able to, and its fused SGD fails if only some parameters have a momentum yet.
"""

import contextlib
import warnings
import weakref

import torch
from fuzz.one_line.world import BackwardError, World
from torch.utils.checkpoint import checkpoint

_LIMITS = ("is a view and", "A view was created in no_grad mode", "has been detached in-place", "but got NoneType")


class _Watch:
    def __init__(self):
        self.is_unsound, self._parameters, self._saved = False, [], []

    def pack(self, tensor):
        self._saved.append(tensor)  # the node itself must not hold it, since that may be a cycle
        return weakref.ref(tensor), tensor.detach(), tensor.detach().clone(), tensor._version, not tensor.is_leaf

    def unpack(self, packed):
        original, tensor, copy, version, had_history = packed
        if original() is not None and had_history and original().is_leaf:
            raise RuntimeError("a saved tensor has been detached in-place")
        if tensor._version != version:
            raise RuntimeError("a saved tensor has been overwritten")
        now = tensor if original() is None else original().detach()
        if not (torch.equal(now, copy) or _are_equal(now, copy)):
            self.is_unsound |= now.untyped_storage().data_ptr() not in [each.data_ptr() for each in self._parameters]
        return tensor

    def checkpoint(self, function, *args, use_reentrant):
        def state():
            tensors = [*self._parameters, self._scope["state"], self._scope["shared"]]
            flags = [each.requires_grad for each in tensors] + [self._scope["norm"].training]
            if not use_reentrant:  # a reentrant one is differentiated as it runs the second time
                flags += [len(self._scope["layer"]._forward_hooks), *[each.requires_grad for each in args]]
            tensors.append(self._scope["generator"].get_state())
            return [each.tolist() for each in tensors], self._scope["array"].tolist(), flags

        def checked(*args):
            states.append(state())
            self.is_unsound |= states[-1] != states[0]
            return function(*args)

        states = []
        return checkpoint(checked, *args, use_reentrant=use_reentrant)

    def forget(self):
        self._saved.clear()

    def enter(self, part):
        self._scope, self._parameters = part.__globals__, part.__globals__["parameters"]
        return part


def _are_equal(first, second):
    """With NaN as equal to itself."""
    return first.shape == second.shape and bool(((first == second) | (first != first)).all())


def failures_in_pytorch(program):
    """What the calls of a program raise without the line, or None if it has no right answer."""
    if "from_numpy" in program.source() and "share_memory_" in program.source():
        return None  # in plain PyTorch, `x.share_memory_()` frees the memory that `from_numpy(x.numpy())` still uses
    watch, tensors = _Watch(), []
    world = World(program, lambda step: step, watch.enter, watch.checkpoint)
    failures = world.failures
    hooks = torch.autograd.graph.saved_tensors_hooks(watch.pack, watch.unpack)
    refuses_hooks = "torch.func.grad" in program.source()
    with contextlib.nullcontext() if refuses_hooks else hooks, warnings.catch_warnings(action="ignore"):
        for call in program.calls:
            given, failure = world.call(call)
            tensors += given
            failures += [failure] * (failure is not None)
            if type(failure) is BackwardError:
                break
    try:
        [each.grad_fn for each in (*tensors, *world.kept)]
    except RuntimeError:  # a view that cannot even be looked at
        return None
    finally:
        watch.forget()
    messages = [f"{each} {each.__cause__}" for each in failures]
    has_limit = any(limit in message for limit in _LIMITS for message in messages)
    return None if watch.is_unsound or has_limit else failures
