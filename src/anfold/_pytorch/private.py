"""Every private name of PyTorch that this package uses. Check these first when a new release breaks something."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch._functorch import eager_transforms, vmap
from torch._higher_order_ops.cond import cond_op
from torch.utils import checkpoint
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

from anfold._pytorch.deferred import RefusedError

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_T: Any = torch.Tensor

# Functions

COND, OPERATORS = cond_op, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
FOREACH = {getattr(torch, name): name.removeprefix("_foreach_") for name in dir(torch) if name.startswith("_foreach_")}
_profiler: Any = torch.ops.profiler
WITHOUT_TENSORS = [
    _C._set_grad_enabled,
    _profiler._record_function_enter_new,
    _profiler._record_function_exit._RecordFunction,
]
ADD_TO_EACH, UNSCALE_EACH = torch._foreach_add_, torch._amp_foreach_non_finite_check_and_unscale_
WEIGHT_NORM, MASK_IS_LEFT_ALIGNED = torch._weight_norm, torch._nested_tensor_from_mask_left_aligned
is_profiling = _C._autograd._profiler_enabled
PAD = _C._nn.pad  # what `torch.compile` captures of `nn.functional.pad`
LOSE_ARGUMENTS = {torch.nn.functional.l1_loss: "weight", torch.chain_matmul: "out"}  # when they hand a call to a mode


def with_lost_argument(func: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Add the argument that a function of `LOSE_ARGUMENTS` has not passed on to the mode. Its frame still has it."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not func.__code__:
        frame = frame.f_back
    name = LOSE_ARGUMENTS[func]
    return {name: frame and frame.f_locals.get(name), **(kwargs or {})}


def is_from_extension(function: Any) -> bool:
    """Whether a function in C belongs to a module other than Python's own, NumPy and PyTorch."""
    package = (getattr(function, "__module__", None) or "builtins").partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("numpy", "torch")


# What `patches.py` replaces, each as an owner and a name

_clip: Any = torch.nn.utils.clip_grad.clip_grad_norm_
CLIP_BY_NORM = _clip.__closure__[_clip.__code__.co_freevars.index("func")], "cell_contents"  # so also where imported
_GENERATOR = "_checkpoint_without_reentrant_generator"
CHECKPOINT = checkpoint, f"{_GENERATOR}_impl" if hasattr(checkpoint, f"{_GENERATOR}_impl") else _GENERATOR
APPLY_IS_COMPILED = type(vars(torch.autograd.Function).get("apply")) is types.ClassMethodDescriptorType
_NO_SETUP, _signature = torch.autograd.Function.setup_context, functools.cache(inspect.signature)
IS_CAUSAL_MASK = torch.nn.modules.transformer, "_detect_is_causal_mask"
PYTHON_FUNCTIONS = torch.nn.functional, torch._tensor  # the modules that call `handle_torch_function` most
OPAQUE = [
    (_C.ScriptFunction, "__call__", "a TorchScript function"),
    (_C.ScriptMethod, "__call__", "a TorchScript method"),
    (torch.Tensor, "set_", "torch.Tensor.set_"),
    (torch.utils, "swap_tensors", "swap_tensors"),
]
UNSEEN: list[tuple[Any, str, str]] = [
    (vmap, "_vmap_increment_nesting", "torch.func.vmap"),
    (eager_transforms, "_grad_increment_nesting", "torch.func.grad"),
    (eager_transforms, "_jvp_increment_nesting", "torch.func.jvp"),
    (eager_transforms, "_func_increment_nesting", "torch.func.functionalize"),
    (torch, "to_dlpack", "to_dlpack"),
    (torch.utils.dlpack, "to_dlpack", "to_dlpack"),
]
if torch.distributed.is_available():  # each of these goes on to give tensors to C++
    _collectives, _parallel = torch.distributed.distributed_c10d, torch.nn.parallel.DistributedDataParallel
    UNSEEN += [(_collectives, name, "a collective") for name in ("_check_single_tensor", "_check_tensor_list")]
    OPAQUE += [(_parallel, name, "DistributedDataParallel") for name in ("_pre_forward", "_post_forward")]


def custom_apply() -> tuple[Any, str]:
    """Where to patch `Function.apply`, which users often bind to a name long before.

    One that is written in Python goes on to the class behind it, which can be given an `apply` too. One that is C++
    can only be replaced, and `when_applied` has to catch the uses that were bound earlier.
    """
    base, given = torch.autograd.function._SingleLevelFunction, vars(torch.autograd.Function).get("apply")
    if APPLY_IS_COMPILED:
        owner, call = torch.autograd.Function, lambda cls, *args, **kwargs: given.__get__(None, cls)(*args, **kwargs)  # type: ignore[union-attr]
    elif getattr(torch.autograd.Function.apply, "__module__", None) == base.__module__:
        owner, call = base, lambda cls, *args, **kwargs: super(base, cls).apply(*args, **kwargs)  # type: ignore[assignment]
    else:
        raise ImportError("calls of custom autograd functions cannot be seen")
    owner.apply = classmethod(hidden_from_compile(call, False))  # type: ignore[method-assign, assignment]
    return owner, "apply"


def when_applied(replace: Callable[[Any, Any], Any]) -> None:
    """Catch the uses of an `apply` that is written in C++.

    It looks up `setup_context` and `forward` before it reads its tensors. It then gets what `replace` gives for the
    class and that method, which is None if the class has none of its own.
    """
    watched: Any = torch.autograd.function.FunctionMeta
    if not _asks_for_setup_first(watched):
        raise ImportError("calls of custom autograd functions cannot be seen")

    def attribute(cls: type, name: str) -> Any:
        found = type.__getattribute__(cls, name)
        if name not in ("setup_context", "forward") or cls.__module__ == watched.__module__:
            return found
        return replace(cls, None if found is _NO_SETUP else found) or found

    watched.__getattribute__ = hidden_from_compile(attribute, False)


def _asks_for_setup_first(meta: Any) -> bool:
    with without_hooks(), in_plain_modes():
        x = torch.zeros(1, device="cpu")

        def attribute(cls: type, name: str) -> Any:
            x.requires_grad_(x.requires_grad or name == "setup_context")
            return type.__getattribute__(cls, name)

        watching = type("Watching", (meta,), {"__getattribute__": attribute})
        probe: Any = watching("Probe", (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, x: x.clone())})
        return bool(probe.apply(x.requires_grad_(False)).requires_grad)


def is_applying_function() -> bool:
    return not (_C._is_fwd_grad_enabled() or _is_inference())


def methods_of(function: Any) -> tuple[Any, Any]:
    """The `forward` of a custom function, and its `setup_context` if it has one, unseen by `when_applied`."""
    forward, setup = (type.__getattribute__(function, name) for name in ("forward", "setup_context"))
    return forward, None if setup is _NO_SETUP else setup


class CheckpointCall(NamedTuple):
    args: Sequence[Any]  # the positional arguments of its function
    again: Callable[[], object] | None  # calls that function again. None if it is known to do nothing but compute
    repeats_draws: bool
    ends_early: bool


def checkpoint_call(original: Any, args: Any, kwargs: Any) -> CheckpointCall | None:
    """None if one of the checkpoint's options needs PyTorch's own way."""
    bound = _signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    given, ends_early = bound.arguments, checkpoint._enable_checkpoint_early_stop
    if given["context_fn"] is not checkpoint.noop_context_fn or given["debug"]:
        return None
    again = (
        None if type(given["fn"]) is _Captured else functools.partial(given["fn"], *given["args"], **given["kwargs"])
    )
    ends_early = given.get("early_stop", True) if ends_early is None else ends_early
    return CheckpointCall(given["args"], again, given["preserve_rng_state"], ends_early)


def may_nest(encoder: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, *_: Any, **__: Any) -> bool:
    """Whether, but for our mode, a `TransformerEncoder` might skip the padded places and give zeros there."""
    if src_key_padding_mask is None or mask is not None or not getattr(encoder, "use_nested_tensor", False):
        return False
    layer = encoder.layers[0]
    wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (src, *layer.parameters()))
    return function_modes() == 1 and not layer.training and not wants_gradient


class _Stance:
    """A stance of `torch.compile` that is `force_eager` while a condition holds, and else the one that it wraps."""

    def __init__(self, usual: Any, condition: Callable[[], bool]) -> None:
        self._usual, self._condition = usual, condition

    def __getattr__(self, name: str) -> Any:
        return "force_eager" if name == "stance" and self._condition() else getattr(self._usual, name)


def run_eagerly_when(condition: Callable[[], bool]) -> None:
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if frames is not None and type(stance := getattr(frames, "_stance", None)) not in (_Stance, type(None)):
        frames._stance = _Stance(stance, condition)


def hidden_from_compile(function: F, with_callees: bool = True) -> F:
    """Keep `torch.compile` from capturing a function of ours that PyTorch may call, such as a backward."""
    frames = _C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if with_callees else default))
    return function


def caller_of_patch(patches: str) -> Any:
    """The code that has called a function of that module, which `torch.compile` may have wrapped in its turn."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__") in (patches, "torch._dynamo.eval_frame"):
        frame = frame.f_back
    return frame.f_code


def running_compiled_call() -> tuple[Any, bool] | None:
    """What `torch.compile` was given for the call that is under way, and whether this is the first question in it."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"] == "torch._dynamo.eval_frame":
            is_first, frame.f_trace_lines = frame.f_trace_lines, False  # a mark that ends with the call
            return frame.f_locals["fn"], is_first
        frame = frame.f_back
    return None


def compiled_function(compiled: Any) -> Any:
    """What `running_compiled_call` gives during a call of `compiled`, if `torch.compile` has made that."""
    function: Any = vars(compiled).get("forward") if isinstance(compiled, torch.nn.Module) else compiled
    function = inspect.unwrap(function, stop=lambda each: hasattr(each, "_torchdynamo_orig_callable"))
    return getattr(function, "_torchdynamo_orig_callable", None)


def use_plain_checkpoints(graph: Any) -> None:
    """Replace the captured checkpoints of a graph with ordinary ones, since the operator does not repeat draws."""
    for module in graph.modules():
        nodes = [node for node in getattr(getattr(module, "graph", None), "nodes", ()) if node.op == "call_function"]
        for node in nodes:
            if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
                buffers = [place for place, each in enumerate(node.args[1:]) if "_buffers_" in str(each)]
                node.target, node.kwargs = plain_checkpoint, {"buffers": buffers}
                module.recompile()


class _Captured(functools.partial[Any]):
    """A function that `torch.compile` has captured, which has its arguments already."""

    def __call__(self, /, *_: Any, **__: Any) -> Any:
        return super().__call__()


def plain_checkpoint(function: Callable[..., Any], *args: Any, buffers: Sequence[int]) -> Any:
    """Checkpoint a captured function. Its modules' `buffers` are not saved as arguments, since it may write to them."""
    watched = [each for place, each in enumerate(args) if place not in buffers]
    return checkpoint.checkpoint(_Captured(function, *args), *watched, use_reentrant=False)


# Modes

without_subclass_hooks = _C.DisableTorchFunctionSubclass
without_hooks = _C.DisableTorchFunction
without_autocast = _C._DisableAutocast
push_mode = _C._push_on_torch_function_stack

_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
_ban_on_hooks = _C._autograd._saved_tensors_hooks_get_disabled_error_message  # such as that of `torch.func.grad`
function_modes, _dispatch_modes = _C._len_torch_function_stack, _C._len_torch_dispatch_stack
mode_at, _pop_mode = _C._get_function_stack_at, _C._pop_torch_function_stack
_mode_stack: Any = torch.overrides._get_current_function_mode_stack
_transforms_active, _forward_ad = _C._are_functorch_transforms_active, torch.autograd.forward_ad
_any_autocast, _is_inference = _C._is_any_autocast_enabled, torch.is_inference_mode_enabled
_has_autocast, _autocast_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
sees_calls = _C._is_torch_function_mode_enabled


class _DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Say no, since otherwise the mode's first use imports `torch.compile`, which takes seconds."""
        return False


DispatchMode: Any = _DispatchMode


def is_usual() -> bool:
    """Whether the grad mode and the default dtype are all of PyTorch's state that a call reads."""
    return plain_autocast() == () and not function_modes()


def plain_autocast() -> tuple[tuple[str, torch.dtype], ...] | None:
    """The state of autocast. None in inference mode, or if anything but a function mode wants to see each op."""
    if _is_inference() or _is_intercepted():
        return None
    return autocast_state() if _any_autocast() else ()


# These are source in this module's names, so that `matchers.py` can ask them without the cost of a call.
_IS_INTERCEPTED = (
    "_saved_tensor_hooks(True) or _dispatch_modes() or _transforms_active() or _forward_ad._current_level >= 0"
)
IS_NOT_PLAIN = f"_is_inference() or {_IS_INTERCEPTED} or _any_autocast()"  # as `plain_autocast() != ()`
_is_intercepted: Callable[[], object] = eval(f"lambda: {_IS_INTERCEPTED}")


def sees_every_op(own_mode: type) -> bool:
    """False if something else wants to see each op: hooks on saved tensors, a transform, or a mode."""
    others = _mode_stack() if function_modes() else ()
    return not _is_intercepted() and all(type(each) in (own_mode, DeviceContext) for each in others)


def unusual_modes(own_mode: type, func: Any, kwargs: dict[str, Any] | None) -> tuple[bool, Any, dict[str, Any] | None]:
    """The grad mode and the state of autocast for a call's key, and its keywords with any default device."""
    if function_modes() or _is_intercepted():
        if not sees_every_op(own_mode):
            raise RefusedError("a hook on saved tensors, a transform or a mode is active")
        default = [each.device for each in _mode_stack() if type(each) is DeviceContext]
        if default and func in _device_constructors() and (kwargs or {}).get("device") is None:
            kwargs = {**(kwargs or {}), "device": default[-1]}
    return torch.is_grad_enabled() and not _is_inference(), autocast_state(), kwargs


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    state = (("cpu", _autocast_dtype("cpu")),) if _has_autocast("cpu") else ()
    return (*state, ("cuda", _autocast_dtype("cuda"))) if _has_autocast("cuda") else state


def is_scripting_trace() -> bool:
    return _C._get_tracing_state() is not None


def with_quick_handover(original: Any, thread: Any) -> Any:
    """Make a quicker `handle_torch_function`. PyTorch's looks through all operands before it asks the mode on top."""

    def handle(func: Any, operands: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (mode := thread.session) is None or not is_on_top(mode):
            return original(func, operands, *args, **kwargs)
        try:
            _pop_mode()
            return mode.__torch_function__(func, (), args, kwargs)
        finally:
            push_mode(mode)

    return hidden_from_compile(handle, False)


def is_on_top(mode: Any) -> bool:
    count = function_modes()
    return count > 0 and mode_at(count - 1) is mode and sees_calls()


class without_top_mode:
    """Takes a mode off the stack, if it is on top, as PyTorch does while that mode handles a call."""

    def __init__(self, mode: Any) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        self._popped = _pop_mode() if is_on_top(self._mode) else None

    def __exit__(self, *exception: object) -> None:
        if self._popped is not None:
            push_mode(self._popped)


def remove_modes(is_unwanted: Callable[[Any], bool]) -> None:
    """From anywhere in this thread's stack of function modes."""
    if count := function_modes():
        stack = [*map(mode_at, range(count))]
        if any(map(is_unwanted, stack)):
            for _ in stack:
                _pop_mode()
            for each in itertools.filterfalse(is_unwanted, stack):
                push_mode(each)


def in_plain_modes() -> contextlib.AbstractContextManager[Any]:
    """Switch off the user's modes, so that new tensors get an ordinary history whatever the function was doing."""
    if is_usual() and torch.is_grad_enabled() and _ban_on_hooks() is None:
        return contextlib.nullcontext()
    stack = contextlib.ExitStack()
    for each in (_C._InferenceMode(False), torch.enable_grad(), without_autocast(), _C._DisableTorchDispatch()):
        stack.enter_context(each)
    stack.enter_context(_without_saved_tensor_hooks())
    return stack


@contextlib.contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """Takes this thread's hooks away for a while, and any ban on them. New ones end up below the others."""
    taken, ban = [], _ban_on_hooks()
    while hooks := _saved_tensor_hooks(True):
        taken.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        _C._autograd._saved_tensors_hooks_enable()
        yield
    finally:
        for hooks in reversed(taken):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)
        if ban is not None:
            _C._autograd._saved_tensors_hooks_disable(ban)


def with_autograd() -> contextlib.AbstractContextManager[Any]:
    """Switch autograd and the tracking of views back on, which PyTorch switches off for `__torch_dispatch__`."""
    keys, excluded = _C.DispatchKey, _C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)  # type: ignore[no-any-return]


# Tensors and their memory

memoryless: Any = _T._make_wrapper_subclass  # a tensor with a shape, strides and a dtype, and no elements
increment_versions = _C._increment_version
is_view = _T._is_view
has_storage, _remove_batch = _C._has_storage, torch._remove_batch_dim
references = sys.getrefcount
_STORAGE = _C.StorageBase
_dtype_of, _nbytes_of, _cdata_of = map(operator.attrgetter, ("dtype", "nbytes", "_cdata"))
_float_at = ctypes.c_float.from_address


def become(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Make the deferred `tensor` stand for `other`, which must not be used again."""
    _C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    for name in ("_slot", "_paths", "_gradient"):
        vars(tensor).pop(name, None)
    return tensor


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that always has the version of this one, and keeps neither its elements nor its history alive."""
    counter = tensor.detach()
    if not counter.is_inference():
        counter.data = counter.new_empty(0)
    return counter


def is_cut_off(tensor: Any) -> bool:
    """Whether it is a view, taken under `no_grad`, of a tensor that requires grad. It says so too, but gets none."""
    try:
        return tensor._is_view() and tensor._base.requires_grad and tensor.is_leaf  # type: ignore[no-any-return]
    except RuntimeError:  # PyTorch refuses to look at the history of such a view once it has been written
        return True


def memory_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def plain(gradient: torch.Tensor) -> torch.Tensor:
    """The same gradient with ordinary elements in memory. The engine also has lazy zeros, negations and conjugates."""
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient.clone() if gradient._is_zerotensor() or gradient.is_neg() or gradient.is_conj() else gradient


def tensor_at(address: int, device: torch.device, dtype: torch.dtype, nbytes: int, *layout: Any) -> torch.Tensor:
    """A tensor of this shape and these strides on memory that it does not own."""
    storage = _C._construct_storage_from_data_pointer(address, device, nbytes)
    return _C.TensorBase.set_(torch.empty(0, dtype=dtype, device=device), storage, 0, *layout)  # type: ignore[no-any-return]


def cells_of(counters: Sequence[torch.Tensor]) -> list[Any] | None:
    """For plain 0-d float32 tensors on the CPU, objects whose `value` is their element. None for any others."""
    if not _guard_for_counters(len(counters)).check(*counters):
        return None
    return [*map(_float_at, map(_T.data_ptr, counters))]


@functools.lru_cache(maxsize=64)
def _guard_for_counters(count: int) -> Any:
    return guard_for_forms((((), (), torch.float32, torch.device("cpu")),) * count)


@functools.lru_cache(maxsize=64)
def guard_for_forms(forms: tuple[Any, ...]) -> Any:
    """`guard_for` plain tensors, each of which is given by its shape, strides, dtype and device.

    The guard never reads the elements of the tensors that it is made from, so those need no memory.
    """
    with in_plain_modes():
        return guard_for([tensor_at(0, device, dtype, sys.maxsize, *layout) for *layout, dtype, device in forms])


def advance(counters: Sequence[torch.Tensor], cells: Sequence[Any] | None) -> None:
    """Add one to each counter. By way of their `cells` that takes a tenth of the time."""
    if cells is None:
        ADD_TO_EACH([*counters], 1)
        return
    for cell in cells:
        cell.value += 1
    increment_versions(counters)


def guard_for(tensors: Sequence[torch.Tensor]) -> Any:
    """Its `check(*others)` says whether those have the same classes, dtypes, shapes, strides, devices and flags.

    Tensors that are alike share a guard, which then stays in the processor's cache.
    """
    shared = _guards_like(tuple([(each.shape, each.requires_grad) for each in tensors]))
    guard = shared[0]
    if guard is None or not guard.check(*tensors):
        guard = shared[0] = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guard


@functools.lru_cache(maxsize=256)
def _guards_like(outline: tuple[Any, ...]) -> list[Any]:
    return [None]


def private_bases(tensors: Sequence[Any]) -> list[int]:
    """The address of each tensor's storage. The list is empty if another party might use any of them."""
    storages = [*map(_T.untyped_storage, tensors)]
    if sum(map(references, storages)) + sum(map(_T._use_count, tensors)) > (_STORAGE_IN_LIST + 1) * len(tensors):
        return []
    return [*map(_STORAGE.data_ptr, storages)] if _are_ordinary(storages, tensors[0].is_cpu) else []


def _are_ordinary(storages: Sequence[Any], on_cpu: bool) -> bool:
    return all(map(_STORAGE.resizable, storages)) and not (on_cpu and any(map(_STORAGE.is_shared, storages)))


def other_holders(storage: Any) -> int:
    """How many tensors use a storage beside one."""
    return int(_C._storage_Use_Count(storage._cdata)) - 2


def _holders(tensors: list[Any]) -> tuple[list[Any], list[list[int]]]:
    """The storages, and a list for each way in which a tensor or its storage can be held, with a count for each."""
    storages = [*map(_T.untyped_storage, tensors)]
    return storages, [
        [*map(references, tensors)],
        [*map(references, storages)],
        [*map(_T._use_count, tensors)],
        [*map(_C._storage_Use_Count, map(_cdata_of, storages))],
        [*map(weakref.getweakrefcount, tensors)],
        [*map(len, map(vars, tensors))],  # an attribute of the user's must not pass to another tensor either
    ]


def are_unheld(tensors: list[Any]) -> Iterable[bool]:
    """For each tensor, whether nothing but this list has it or its storage, and that storage has nothing more."""
    storages, counts = _holders(tensors)
    if [*map(_STORAGE.nbytes, storages)] != [*map(_nbytes_of, tensors)] or not _are_ordinary(
        storages, tensors[0].is_cpu
    ):
        return ()
    if [*map(list.count, counts, _UNHELD)] == [len(tensors)] * len(counts):
        return itertools.repeat(True)
    return map(_UNHELD.__eq__, zip(*counts))


def held_by_others(tensors: list[Any]) -> list[int]:
    """The places of the tensors that more than their slot and this list refer to, be it weakly. None counts as one."""
    counts: Iterable[int] = map(references, tensors)
    if any(map(weakref.getweakrefcount, tensors)):
        counts = map(operator.add, counts, map(weakref.getweakrefcount, tensors))
    return [*itertools.compress(itertools.count(), map(operator.sub, counts, itertools.repeat(_IN_SLOT)))]


def _count_in_slot() -> int:
    slot = [torch.empty(0, device="cpu")]
    return next(map(references, [*slot]))


def _count_references() -> tuple[tuple[int, ...], int]:
    """What the counts are for a tensor that nothing else holds. They differ between releases of Python and PyTorch."""

    def of_storage(tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        return references(storage)

    held = [torch.empty(1, device="cpu")]
    alone, of_unheld = _holders(held)[1], of_storage(held[0])
    for hold in (lambda x: x, _T.detach, _T.untyped_storage):
        other = hold(held[0])
        if _holders(held)[1] == alone or (hold is _T.untyped_storage and of_storage(held[0]) <= of_unheld):
            raise ImportError("reference counts do not show who holds a tensor")
        del other
    return next(zip(*alone)), of_unheld


with without_hooks(), _C._DisableTorchDispatch(), _C._InferenceMode(False):  # whatever modes the user is in
    _UNHELD, STORAGE_REFERENCES = _count_references()
    _STORAGE_IN_LIST = _UNHELD[1]
    _IN_SLOT, _slots = _count_in_slot(), [torch.empty(0, device="cpu") for _ in range(2)]
    _kept = _slots[1]
    if held_by_others([*_slots]) != [1]:
        raise ImportError("reference counts do not show who holds a tensor")

# Autograd

_NEEDED = [*map(operator.attrgetter, ("requires_grad", "is_leaf"))]  # of a bare leaf
_UNWANTED = [*map(operator.attrgetter, ("_backward_hooks", "_post_accumulate_grad_hooks")), _T._is_view]


running_backward = _C._current_graph_task_id
keeps_graph = _C._autograd._get_current_graph_task_keep_graph  # whether the running backward has `retain_graph`


class WantedInputs:
    """Tells which inputs of a node the running backward goes on to. That is all, unless it was given `inputs`."""

    def __init__(self, node: Any) -> None:
        self._node, self._unwanted = node, 0
        self._wanted = -1 if torch.autograd._is_checkpoint_valid() else 0  # type: ignore[no-untyped-call]

    def any_of(self, inputs: int) -> bool:
        """`inputs` has a bit for each. PyTorch is slow to answer, so it is asked about as few as possible."""
        while not inputs & self._wanted and (unknown := inputs & ~self._unwanted):
            bit = unknown & -unknown
            if _will_run(self._node.next_functions[bit.bit_length() - 1][0]):
                self._wanted |= bit
            else:
                self._unwanted |= bit
        return bool(inputs & self._wanted)


def _will_run(node: Any) -> bool:
    try:
        return node is not None and bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # which it raises for the leaves that `autograd.grad` has been asked about, and no others
        return True


def have_saved_anything(nodes: list[Any]) -> bool:
    """Whether any of these nodes of PyTorch's graph, or any behind them, holds a saved tensor."""
    while nodes:
        if (node := nodes.pop()) is not None and not isinstance(node, torch.autograd.function.BackwardCFunction):
            names = [name.removeprefix("_raw") for name in dir(node) if name.startswith("_raw_saved_")]
            if any(isinstance(getattr(node, name), torch.Tensor) for name in names):
                return True
            nodes += [each for each, _ in node.next_functions]
    return False


def for_each_in_batch(function: Callable[[Sequence[Any]], Sequence[Any]], douts: Sequence[Any]) -> Sequence[Any]:
    """`function(douts)`. With `is_grads_batched`, each of them stands for several, which are then taken in turn."""
    if all(each is None or has_storage(each) or each.layout is not torch.strided for each in douts):
        return function(douts)
    level = _C._vmapmode_increment_nesting() - 1
    _C._vmapmode_decrement_nesting()
    count = next(len(_remove_batch(each, level, 0, 0)) for each in douts if each is not None and not has_storage(each))
    wholes = [each if each is None else _remove_batch(each, level, count, 0) for each in douts]
    rows = [function([each if each is None else each[place] for each in wholes]) for place in range(count)]
    return [None if each[0] is None else torch._add_batch_dim(torch.stack(each), 0, level) for each in zip(*rows)]


def hooks_of(leaf: Any) -> tuple[list[Any], list[Any]]:
    """A leaf's hooks: those that see its gradient, and those that are called once its `.grad` has that."""
    return [*(leaf._backward_hooks or {}).values()], [*(leaf._post_accumulate_grad_hooks or {}).values()]


def are_bare_leaves(tensors: Sequence[Any]) -> bool:
    """Whether a gradient has only to become the `.grad` of each. False need not mean that any has a hook."""
    return (
        all(all(map(each, tensors)) for each in _NEEDED)
        and not any(any(map(each, tensors)) for each in _UNWANTED)
        and sum(map(_T._use_count, tensors)) == len(tensors)
        and (
            not hasattr(_T, "grad_dtype")
            or [*map(operator.attrgetter("grad_dtype"), tensors)] == [*map(_dtype_of, tensors)]
        )
    )


def has_gradient_hooks(leaf: Any) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks) or not has_only_tensor_hooks(leaf)


def has_only_tensor_hooks(leaf: Any) -> bool:
    """False if the node that accumulates its gradient has work of its own. That only lives while something holds it.

    A hook in C++, such as those of `DistributedDataParallel`, cannot be seen, so in a process group any holder counts.
    """
    if getattr(leaf, "grad_dtype", None) not in (None, leaf.dtype):
        return False
    if leaf._use_count() == 1:
        return True
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    return not _has_others(node.register_hook(_no_hook)) | _has_others(node.register_prehook(_no_hook))


def _no_hook(*gradients: Any) -> None:
    pass


def _has_others(handle: Any) -> bool:
    """Whether a node has hooks beside the one of this handle. A new handle is the only way to see them."""
    with handle:
        return len(handle.hooks_dict_ref()) > 1


# GPUs


def current_stream(index: int) -> int:
    return int(_C._cuda_getCurrentRawStream(index))


set_cudnn_benchmark = _C._set_cudnn_benchmark  # the public switch can be frozen


def allows_tf32(op: str) -> bool:
    """For "matmul" or "conv". The older switches raise once a program has used the newer ones."""
    return bool(_C._get_fp32_precision_getter("cuda", op) == "tf32")


# What marks or changes the order of a GPU's work, or runs work that no mode sees. A build without CUDA lacks some.
_cuda: Any = torch.cuda
ORDERING = [
    (owner, name, reason)
    for owner, names, reason in (
        (_C, "_cuda_setStream _accelerator_setStream", "the current stream changes"),
        (_cuda.Stream, "__enter__ __exit__", "the current stream changes"),
        (_C, "_cuda_synchronize _accelerator_synchronizeDevice", "Python waits for the GPU"),
        (_cuda.Stream, "synchronize query", "Python waits for the GPU"),
        (_cuda.Event, "record", "an event is recorded"),
        (_cuda.CUDAGraph, "capture_begin capture_end replay", "a CUDA graph of the user's"),
    )
    for name in names.split()
    if hasattr(owner, name)
]
CHOOSING_DEVICE = [
    (owner, name)
    for owner, names in (
        (
            _C,
            "_cuda_setDevice _accelerator_setDeviceIndex _accelerator_exchangeDevice _accelerator_maybeExchangeDevice",
        ),
        (_cuda, "_exchange_device _maybe_exchange_device"),
    )
    for name in names.split()
    if torch.backends.cuda.is_built() and hasattr(owner, name)  # type: ignore[no-untyped-call]
]


def end_spoiled_capture(device: torch.device, pool: Any, generators: Iterable[torch.Generator]) -> None:
    """Capture an empty graph, since PyTorch's allocator and generators take a failed capture to go on until then."""
    with contextlib.suppress(RuntimeError):
        _C._cuda_endAllocateToPool(device.index, pool)
    other = torch.cuda.CUDAGraph()
    for generator in generators:
        other.register_generator_state(generator)
    other.capture_begin(capture_error_mode="relaxed")
    torch.zeros((), device=device)
    other.capture_end()


_ATTENTION_SWITCHES = [getattr(_C, f"_get_{name}_sdp_enabled") for name in ("math", "flash", "mem_efficient", "cudnn")]


_ATTENTION_SWITCHES += [torch.are_deterministic_algorithms_enabled]
choose_attention: Any = torch._fused_sdp_choice


def attention_switches() -> tuple[Any, ...]:
    """All that its choice of a kernel depends on, beside the arguments."""
    return *map(operator.call, _ATTENTION_SWITCHES), *_C._get_sdp_priority_order()


@functools.cache
def schema_of(op: Any) -> tuple[dict[str, Any], list[str]]:
    """The names of an operator's arguments, with their defaults, and those of its results."""
    schema = op._schema
    return {each.name: each.default_value for each in schema.arguments}, [each.name for each in schema.returns]
