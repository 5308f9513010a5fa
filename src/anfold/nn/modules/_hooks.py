"""Calling a module, and the hooks that run around the call and in its backward pass."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from anfold._core.differentiation.mode import mode
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold._core.tracing.jit import compile
from anfold.autograd import Function

Stage: TypeAlias = Literal["forward_pre", "forward", "backward_pre", "backward"]
Gradients: TypeAlias = tuple[Tensor | None, ...]


class _Hook(NamedTuple):
    """A function that is registered on a module, the stage at which it runs, and the options that it was given."""

    stage: Stage
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False


class RemovableHandle:
    """Takes a module's hook off again: by `remove`, or at the end of a `with` block."""

    def __init__(self, module: Hooked | None, hook: _Hook) -> None:
        self._module, self._hook = None if module is None else weakref.ref(module), hook

    def remove(self) -> None:
        if self._module is not None and (module := self._module()) is not None:
            module._call_hooks = tuple(hook for hook in module._call_hooks if hook is not self._hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemovableHandle, (self._module and self._module(), self._hook)  # models keep handles, and get copied


class _NoHookDict:
    """Stands where PyTorch keeps hooks, so that an assignment which is meant to clear them does not pass for done."""

    def __get__(self, module: object, kind: object = None) -> Self:
        if module is not None:
            self.__set__(module, None)
        return self

    def __set__(self, module: object, value: object) -> None:
        raise error(AttributeError, type(module).__name__, "has no dicts of hooks. Remove a hook through its handle")


class Hooked:
    """The part of `Module` that runs it. A hook that returns something other than None replaces what it was shown."""

    _call_hooks: tuple[_Hook, ...]
    _compiled: Callable[..., Any] | None = None  # `_call_impl`, once `compile` has jitted it

    _forward_hooks = _forward_pre_hooks = _backward_hooks = _backward_pre_hooks = _NoHookDict()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise error(NotImplementedError, type(self).__name__, 'the module is missing the required "forward" method')

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is not None:
            return self._compiled(self, *args, **kwargs)
        return _Call(self, args, kwargs).run() if self._call_hooks else self.forward(*args, **kwargs)

    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        return _Call(self, args, kwargs).run() if self._call_hooks else self.forward(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Make calls of this module run compiled, hooks included. The arguments are those of `anfold.compile`.

        As in PyTorch, a deep copy or a pickle of the module is not compiled.
        """
        self._compiled = compile(Hooked._call_impl, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def _add_hook(self, hook: _Hook, prepend: bool) -> RemovableHandle:
        if not callable(hook.function):
            raise error(TypeError, f"{hook.stage} hook", f"expected a function, got {type(hook.function).__name__}")
        self._call_hooks = (hook, *self._call_hooks) if prepend else (*self._call_hooks, hook)
        return RemovableHandle(self, hook)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)`, or `hook(module, args, kwargs)`, runs before `forward`."""
        return self._add_hook(_Hook("forward_pre", hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """`hook(module, args, output)` runs after `forward`; with `always_call` even if that raised."""
        return self._add_hook(_Hook("forward", hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_output)` runs when the gradients of the outputs are known."""
        return self._add_hook(_Hook("backward_pre", hook), prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` runs when the gradients of the positional inputs are known."""
        return self._add_hook(_Hook("backward", hook), prepend)

    def register_backward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        message = "is not supported, since it sees only a module's last op. Use register_full_backward_hook"
        raise error(NotImplementedError, "register_backward_hook", message)


class _Call:
    """One call of a module that has hooks."""

    def __init__(self, module: Hooked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs
        self.output: Any = None
        self.waiting = [hook for hook in module._call_hooks if hook.stage == "forward"]

    def run(self) -> Any:
        try:
            return self._run()
        except Exception:
            for hook in self.waiting:
                if hook.always_call:
                    try:
                        self._after(hook)
                    except Exception as failure:  # must not hide the first one
                        warnings.warn(f"a forward hook with always_call=True raised {failure!r}", stacklevel=3)
            raise

    def _run(self) -> Any:
        hooks = self.module._call_hooks
        for hook in hooks:
            if hook.stage == "forward_pre":
                self._before(hook)
        backward = [hook for hook in hooks if hook.stage.startswith("backward")]
        watch = _BackwardWatch(self.module, backward) if backward and mode.grad else None
        if watch:
            self.args = watch.inputs(self.args)
        self.output = self.module.forward(*self.args, **self.kwargs)
        while self.waiting:
            self._after(self.waiting.pop(0))
        return watch.outputs(self.output) if watch else self.output

    def _before(self, hook: _Hook) -> None:
        result = hook.function(self.module, self.args, *[self.kwargs] * hook.with_kwargs)
        if result is None:
            return
        if not hook.with_kwargs:
            self.args = result if isinstance(result, tuple) else (result,)
        elif isinstance(result, tuple) and len(result) == 2:
            self.args, self.kwargs = result
        else:
            raise error(RuntimeError, "forward_pre hook", f"must return None or (args, kwargs), got {result!r}")

    def _after(self, hook: _Hook) -> None:
        result = hook.function(self.module, self.args, *[self.kwargs] * hook.with_kwargs, self.output)
        self.output = self.output if result is None else result


class _Tap(Function):
    """Changes no value, and passes the gradients of all of them through a function at once."""

    @staticmethod
    def forward(ctx: Any, on_gradients: Callable[[Gradients], Gradients], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.on_gradients = on_gradients
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        return None, *ctx.on_gradients(gradients)


def _tap(values: tuple[Any, ...], on_gradients: Callable[[Gradients], Gradients]) -> tuple[Any, ...]:
    """`values`, whose gradients go through `on_gradients`, with None for each value that has none."""
    count, places = len(values), [place for place, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad]
    if not places:
        return values

    def on_some(gradients: Gradients) -> Gradients:
        results = on_gradients(tuple(map(dict(zip(places, gradients)).get, range(count))))
        return tuple(results[place] for place in places)

    tapped = dict(zip(places, _Tap.apply(on_some, *[values[place] for place in places])))
    return tuple(tapped.get(place, value) for place, value in enumerate(values))


class _BackwardWatch:
    """Runs the backward hooks of one call, from a tap on its outputs and one on its inputs."""

    def __init__(self, module: Hooked, hooks: Sequence[_Hook]) -> None:
        self.module, self.hooks = module, hooks
        self.grad_output: Gradients | None = None
        self.no_grad_input: Gradients | None = None  # what hooks see if no input wants a gradient

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tapped = _tap(args, self._on_input)
        if tapped is args:
            self.no_grad_input = (None,) * len(args)
        return tapped

    def outputs(self, output: Any) -> Any:
        if isinstance(output, Tensor):
            return _tap((output,), self._on_output)[0]
        if not isinstance(output, tuple):
            message = f"needs a module that returns a tensor or a tuple, got {type(output).__name__}"
            raise error(TypeError, "backward hook", message)
        return getattr(type(output), "_make", tuple)(_tap(output, self._on_output))

    def _through(self, stage: Stage, gradients: Gradients, *shown: Gradients) -> Gradients:
        for hook in self.hooks:
            if hook.stage == stage and (result := hook.function(self.module, gradients, *shown)) is not None:
                if not isinstance(result, tuple | list) or len(result) != len(gradients):
                    raise error(
                        RuntimeError, f"{stage} hook", f"must return None or a tuple of {len(gradients)} gradients"
                    )
                gradients = tuple(result)
        return gradients

    def _on_output(self, gradients: Gradients) -> Gradients:
        self.grad_output = gradients = self._through("backward_pre", gradients)
        if self.no_grad_input is not None and any(x is not None for x in self._on_input(self.no_grad_input)):
            raise error(RuntimeError, "backward hook", "returned a gradient although no input requires one")
        return gradients

    def _on_input(self, gradients: Gradients) -> Gradients:
        grad_output, self.grad_output = self.grad_output, None
        return gradients if grad_output is None else self._through("backward", gradients, grad_output)
