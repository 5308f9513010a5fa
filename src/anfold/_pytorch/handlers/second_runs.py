"""The second run of a checkpoint's function, which PyTorch makes once a backward needs a value from it.

Our program repeats the ops of the first run by itself. The function still runs again, for all else that its Python
does: hooks are called, lists grow and Python's `random` moves on. Its ops are put off as usual, and are dropped unless
it keeps a result. As in PyTorch, it ends early, after the last call that saves something for backward.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sized

import torch

from anfold._core.tracing.jit import Jitted
from anfold._pytorch import private
from anfold._pytorch.devices import Generators
from anfold._pytorch.matching.session import Session, thread
from anfold._pytorch.pending.paths import Modes
from anfold._pytorch.refusals import EarlyEnd, RefusedError
from anfold._pytorch.translating.translation import SyntheticCall, Translation


def _begin(translation: Translation, saving_calls: int, device: torch.device) -> None:
    """Translate the start of a second run. If a piece starts with this call, it is a piece for `device`."""
    translation.second_run, translation.calls_to_end = len(translation.emit.nodes), saving_calls


def _end(translation: Translation, device: torch.device) -> None:
    if (first := translation.second_run) is not None:
        translation.optional.update(dict.fromkeys(translation.emit.nodes[first:], first))
    translation.second_run = None


_BEGIN, _END = SyntheticCall("checkpoint", _begin), SyntheticCall("checkpoint", _end)


class SecondRun:
    """A checkpoint's function with its arguments, its modes and the states of the generators at its first run.

    It ends after `saving_calls`, unless that is 0. Without `generators` it draws new numbers.
    """

    def __init__(
        self,
        function: Callable[[], object],
        saving_calls: int,
        modes: Modes,
        device: torch.device,
        generators: Generators | None,
    ) -> None:
        self._function, self._saving_calls = function, saving_calls
        self._modes, self._device, self._generators = modes, device, generators
        self._under_way: Sized = ()  # a list that is not empty while the put-off backward in which it ran goes on
        self._backward: int | None = None  # the last backward of PyTorch's engine in which it has run

    def run_once(self, session: Session, under_way: Sized) -> None:
        """Run it, unless it has run in this backward, which is put off and empties `under_way` when it ends."""
        if not self._under_way:
            self._under_way = under_way
            self.run(session)

    def run(self, session: Session | None) -> None:
        with contextlib.ExitStack() as stack:
            if self._generators is not None:
                stack.callback(Generators(self._device).restore)
                self._generators.restore()
            stack.enter_context(torch.enable_grad())
            for device in {"cpu", self._device.type}:
                lower = dict(self._modes.autocast).get(device)
                stack.enter_context(torch.autocast(device, lower, lower is not None))
            if session is not None:
                self._mark(session, _BEGIN, self._saving_calls)
                stack.callback(self._mark, session, _END)
                stack.enter_context(session)
            with contextlib.suppress(EarlyEnd):
                self._function()

    def _mark(self, session: Session, call: SyntheticCall, *args: int) -> None:
        """Record the start or the end. Its draws on a GPU form a series of their own, so they can be dropped."""
        try:
            session.record(call, args, {"device": self._device})
        except RefusedError:
            session.read("a checkpoint runs again in PyTorch")
        session.piece.after_draws = None

    def __call__(self) -> None:
        """Run it for PyTorch's engine, at most once in each backward."""
        if not self._under_way and self._backward != private.running_backward():
            self._backward = private.running_backward()
            _compiled(self)


def _run_in_jitted_call(second_run: SecondRun) -> None:
    with private.without_top_mode(thread.session):
        second_run.run(thread.session)


_compiled = Jitted(_run_in_jitted_call, check=False, may_give_up=False)
