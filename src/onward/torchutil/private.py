"""Every use of torch's private API, each with its reason and the public way to do the same.

Private names change without notice, so a torch newer than `NEWEST_TESTED` gets the public way,
which is slower and gives the same bits. To admit a new torch, raise that version and run
tests/torchutil/test_private.py on it. What only DTensors need is in private_meshes.py.
"""

import inspect
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, ParamSpec, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

NEWEST_TESTED = (2, 13)
_IS_TESTED = tuple(map(int, torch.__version__.split(".")[:2])) <= NEWEST_TESTED

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _instead_of(public: Callable[_P, _R]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    return lambda private: private if _IS_TESTED else public


def _public_backward(loss: Tensor, inputs: list[Tensor] | None, seed: Tensor | None = None) -> None:
    loss.backward(seed, inputs=inputs)


@_instead_of(_public_backward)
def backward(loss: Tensor, inputs: list[Tensor] | None, seed: Tensor | None = None) -> None:
    """`loss.backward(seed, inputs=inputs)`. The layers of Python above autograd's engine take a
    tenth of a small model's step, so a plain scalar goes past them. The last of them serves debug
    logs and a GPU's threads, and is kept for those."""
    if inputs is not None or torch.overrides.has_torch_function_unary(loss):
        loss.backward(seed, inputs=inputs)
        return
    run = torch.autograd.graph._engine_run_backward
    if loss.is_cpu and not torch.autograd.graph.log.isEnabledFor(logging.DEBUG):
        run = torch.autograd.Variable._execution_engine.run_backward
    seeds = (torch.ones_like(loss) if seed is None else seed,)
    run((loss,), seeds, False, False, (), allow_unreachable=True, accumulate_grad=True)


def _public_step_of(optimizer: Any) -> Callable[[], object]:
    return lambda: optimizer.step()  # Looked up each time, since someone may patch it later.


@_instead_of(_public_step_of)
def step_of(optimizer: Any) -> Callable[[], object]:
    """A function that calls `optimizer.step()`.

    torch wraps that method to run hooks and to label it for the profiler, and on a small model the
    label costs a tenth of the whole step. So while there are no hooks and no profiler, this goes
    past that wrapper, and past the one that turns gradients off and keeps torch.compile out.
    Whatever else anyone has put around the method is left in place.
    """
    method, patch = type(optimizer).step, vars(optimizer).get("step")
    # A scheduler's patch only notes that the method was called.
    harmless = patch is None or (_defined_in(patch, "LRScheduler.") and patch.__wrapped__ is method)
    known = _defined_in(method, "Optimizer.profile_hook_step.")
    # A wrapper such as Lookahead may never have called torch's constructor.
    if not (harmless and known and hasattr(optimizer, "_optimizer_step_pre_hooks")):
        return _public_step_of(optimizer)
    home = sys.modules[torch.optim.Optimizer.__module__]
    hooks = (
        optimizer._optimizer_step_pre_hooks,
        getattr(optimizer, "_optimizer_step_post_hooks", True),
        home._global_optimizer_pre_hooks,
        home._global_optimizer_post_hooks,
    )
    inner = method.__wrapped__
    differentiable = optimizer.defaults.get("differentiable", True)
    if not differentiable and _defined_in(inner, "_use_grad_for_differentiable."):
        inner = partial(_without_gradients, inner.__wrapped__)

    def step() -> None:
        profiled = torch.autograd.profiler._is_profiler_enabled
        if any(hooks) or profiled or optimizer.__dict__.get("step") is not patch:
            optimizer.step()
        else:
            optimizer._opt_called = True
            inner(optimizer)

    return step


def _without_gradients(step: Any, optimizer: Any) -> None:
    before = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        step(optimizer)
    finally:
        torch._C._set_grad_enabled(before)


def _defined_in(function: Any, scope: str) -> bool:
    return inspect.isfunction(function) and function.__code__.co_qualname.startswith(scope)


def _public_all_finite(tensors: Sequence[Tensor]) -> bool:
    dense = (tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors)
    return all(tensor.isfinite().all() for tensor in dense)


def _public_finite_check() -> Callable[[Sequence[Tensor]], bool]:
    return _public_all_finite


@_instead_of(_public_finite_check)
def finite_check() -> Callable[[Sequence[Tensor]], bool]:
    """A function that tells whether tensors on the CPU are all finite. With the kernel of torch's
    GradScaler, that takes about a tenth of the time of their norm."""
    found = torch.zeros(1, dtype=torch.float32, device="cpu")
    one = torch.ones(1, dtype=torch.float32, device="cpu")
    flag = found.numpy().data  # Reading it here is quicker than item().

    def all_finite(tensors: Sequence[Tensor]) -> bool:
        # One fused call wins on small tensors. It also writes them, so a sum wins on large ones.
        small = []
        for tensor in tensors:
            if tensor.numel() <= 2**14:
                small.append(tensor)
            elif not math.isfinite(abs(tensor.sum().item())):
                return _public_all_finite(tensors)  # The sum alone may have overflowed.
        try:
            torch._amp_foreach_non_finite_check_and_unscale_(small, found, one)
        except RuntimeError:  # It takes dense real tensors on the CPU only.
            return _public_all_finite(small)
        if flag[0]:
            found.zero_()
            return False
        return True

    return all_finite


def _public_multiply_each(tensors: list[Tensor], factor: Any) -> None:
    for tensor in tensors:
        # On a CPU, the private way first rounds a plain number to a 16-bit tensor's precision.
        rounds = tensor.is_cpu and tensor.element_size() == 2 and not torch.is_tensor(factor)
        tensor.mul_(torch.tensor(factor, dtype=tensor.dtype, device="cpu") if rounds else factor)


@_instead_of(_public_multiply_each)
def multiply_each(tensors: list[Tensor], factor: Any) -> None:
    """In place. On a GPU this is one kernel, where a loop starts one for each tensor."""
    torch._foreach_mul_([t._values() if t.is_sparse else t for t in tensors], factor)


def _public_lerp_each(tensors: list[Tensor], ends: list[Tensor], fraction: float) -> None:
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end, fraction)


@_instead_of(_public_lerp_each)
def lerp_each(tensors: list[Tensor], ends: list[Tensor], fraction: float) -> None:
    """In place. On a GPU this is one kernel, where a loop starts one for each tensor."""
    torch._foreach_lerp_(tensors, ends, fraction)


def _public_add_each(tensors: list[Tensor], others: list[Tensor]) -> None:
    for tensor, other in zip(tensors, others, strict=True):
        tensor.add_(other)


@_instead_of(_public_add_each)
def add_each(tensors: list[Tensor], others: list[Tensor]) -> None:
    """In place. On a GPU this is one kernel, where a loop starts one for each tensor."""
    torch._foreach_add_(tensors, others)


def _public_copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@_instead_of(_public_copy_each)
def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU this is one kernel if the sources have one dtype."""
    torch._foreach_copy_(targets, sources)


def _public_zero_each_unless(keep: Tensor, tensors: list[Tensor], zeros: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.masked_fill_(keep != 1, 0)


@_instead_of(_public_zero_each_unless)
def zero_each_unless(keep: Tensor, tensors: list[Tensor], zeros: list[Tensor]) -> None:
    """Overwrite `tensors` with `zeros` unless `keep`, a float32 on their device, is 1.

    Multiplying wouldn't do, since 0 × NaN is NaN. The fused optimizers are the only kernels that
    take a list of tensors and a condition: they return at once if `found_inf` is 1. Otherwise
    SGD's first step copies its gradients to its momentum buffers. All the tensors must have one
    real dtype and no gaps, and each the strides of its zeros.
    """
    torch._fused_sgd_(
        zeros,
        zeros,
        tensors,
        weight_decay=0.0,
        momentum=1.0,
        lr=0.0,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=True,
        found_inf=keep,
    )


def _public_broadcast(tensors: list[Tensor], group: Any = None) -> None:
    for tensor in tensors:
        # As bytes, because a backend takes neither every layout nor every dtype.
        data = tensor.flatten().contiguous().view(torch.uint8)
        dist.broadcast(data, group=group, group_src=0)
        tensor.copy_(data.view(tensor.dtype).view(tensor.shape))


@_instead_of(_public_broadcast)
def broadcast(tensors: list[Tensor], group: Any = None) -> None:
    """Overwrite each tensor with the first rank's. Like DDP, this packs them into few messages."""
    dist._broadcast_coalesced(group or dist.group.WORLD, tensors, 2**27, 0)  # type: ignore[arg-type,attr-defined,unused-ignore]


def _public_timeout_of(group: Any) -> timedelta:
    # torch gives its timeout to a store that it opens. A user's own store may have a short one.
    of_store: timedelta = group.get_group_store().timeout
    return max(of_store, dist.constants.default_pg_timeout)


@_instead_of(_public_timeout_of)
def timeout_of(group: Any) -> timedelta:
    """How long the collectives of a process group wait. The public way finds only a timeout that
    is longer than torch's own."""
    try:
        backends = [group._get_backend(device) for device in group._device_types]
        timeout: timedelta = max(backend.options._timeout for backend in backends)
    except (AttributeError, RuntimeError, ValueError):  # This backend has no options.
        return _public_timeout_of(group)
    return timeout


def _public_let_ranks_save(seconds: int) -> None:
    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(seconds)


@_instead_of(_public_let_ranks_save)
def let_ranks_save(seconds: int) -> None:
    """Make a torchrun in this process wait that long, between passing a signal on and killing its
    ranks. torch 2.11 has no setting for that, and always takes the default of this method."""
    from torch.distributed.elastic.multiprocessing.api import PContext

    close = PContext.close

    def close_patiently(context: Any, death_sig: Any = None, timeout: int = 30) -> None:
        close(context, death_sig, seconds if death_sig else timeout)

    PContext.close = close_patiently  # type: ignore[method-assign,assignment]


def _public_sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor, bool]:
    summed = tensor.coalesce()
    return summed.indices(), summed.values(), True


@_instead_of(_public_sparse_parts)
def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor, bool]:
    """A sparse tensor's indices and values, and whether it is coalesced. The public way must add
    up repeated indices first. That keeps its value, but may change how later sums round."""
    return tensor._indices(), tensor._values(), tensor.is_coalesced()


def _public_end_workers(loading: list[Any], workers: Iterable[Any]) -> None:
    loading.clear()  # With its last reference gone, the iterator asks its workers to end.
    for worker in workers:  # They ignore the SIGTERM that it sends to a slow one.
        worker.kill()


@_instead_of(_public_end_workers)
def end_workers(loading: list[Any], workers: Iterable[Any]) -> None:
    """Kill the `workers` of the DataLoader's iterator that `loading` holds. An orderly end waits
    for batches that nobody wants, and for ever on a lock that a dead worker holds."""
    batches = loading.pop()
    if batches._worker_pids_set:  # Or torch would report their deaths as an error.
        torch._C._remove_worker_pids(id(batches))
        batches._worker_pids_set = False
    if pinning := getattr(batches, "_pin_memory_thread", None):
        # It must end first, or it would wait forever on half a message.
        batches._pin_memory_thread_done_event.set()
        batches._worker_result_queue.put((None, None))
        pinning.join()
    for worker in batches._workers:
        worker.kill()
    batches._workers_done_event = threading.Event()
    batches._shutdown_workers()


def _public_sizes_its_own_buffers(module: nn.Module) -> bool:
    return True  # A buffer that doesn't fit is then found a little later, by loading it.


@_instead_of(_public_sizes_its_own_buffers)
def sizes_its_own_buffers(module: nn.Module) -> bool:
    """Whether `module` loads its state in its own way, as torch's quantizers do."""
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict


def _public_loads_plainly(module: nn.Module) -> bool:
    return False


@_instead_of(_public_loads_plainly)
def loads_plainly(module: nn.Module) -> bool:
    """Whether `module` leaves the saving and loading of its children to them, and to no hook."""
    kind = type(module)
    return not (
        kind.load_state_dict is not nn.Module.load_state_dict
        or kind.state_dict is not nn.Module.state_dict
        or kind._load_from_state_dict is not nn.Module._load_from_state_dict
        or module._state_dict_hooks
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
    )


class _NoticingCollectives(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.noticed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.noticed |= "c10d" in (getattr(func, "__module__", None) or "")
        return func(*args, **kwargs or {})


@contextmanager
def _public_watching_collectives(ignored: Container[Any]) -> Iterator[Callable[[], bool]]:
    with _NoticingCollectives() as mode:  # It sees this thread only, so none needs ignoring.
        yield lambda: mode.noticed


@_instead_of(_public_watching_collectives)
@contextmanager
def watching_collectives(ignored: Container[Any]) -> Iterator[Callable[[], bool]]:
    """A function that tells any thread whether the block has begun a collective, outside the
    `ignored` groups. Each group counts its own. The public way looks at every call in the block,
    which makes compiled code compile again and turns attention's fast path off."""
    known = dist.distributed_c10d._world.pg_map
    groups = [group for group in known if group not in ignored and group.size() > 1]

    def counts() -> list[int]:
        return [group._get_sequence_number_for_group() for group in groups]  # type: ignore[attr-defined,unused-ignore]

    try:
        before = counts()
    except RuntimeError:  # This backend doesn't count.
        before = None
    if before is None:
        with _public_watching_collectives(ignored) as any_began:
            yield any_began
    else:
        yield lambda: counts() != before


# The rest has no public way, so it serves every torch. Where torch drops a name, nothing fails.

COMPILED_PART = "_orig_mod"
CHECKPOINTED_PART = "_checkpoint_wrapped_module"
"""Where torch.compile and checkpoint_wrapper keep the module that they wrap, and so a part of its
parameters' names. torch has no way to ask for the names without them. If it renames one, saved
keys keep the new name, and fit only a model that is wrapped alike."""


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called. It only serves to make an error clearer."""
    return getattr(module, "_compiled_call_impl", None) is not None


@dataclass
class Compilation:
    """One graph that torch.compile makes."""

    function: str
    """Tells the compiled functions of this process apart."""
    earlier: int
    """How often this process has compiled that function before."""
    is_dynamic: bool = False
    """Whether the graph serves tensors of many sizes. This is known once it is made."""


@contextmanager
def watching_compilations(
    around: Callable[[Compilation], AbstractContextManager[None]],
    otherwise: Callable[[], AbstractContextManager[None]],
) -> Iterator[Callable[[], bool]]:
    """Make each of the block's compilations inside `around(compilation)`, which must not raise.
    The block gets a function that tells whether `torch.compiler.reset()` has put an end to that.

    torch has public settings for shapes, but doesn't tell when it compiles, or what came of it.
    If it drops one of these names, the whole block runs inside `otherwise()`, the public way.
    """
    making = ExitStack()

    def start(event: Any) -> None:
        if event.callback_trigger is of_a_function:
            function, _, earlier = event.compile_id.rpartition("/")
            compilation, context = Compilation(function, int(earlier)), current_context()
            making.enter_context(around(compilation))
            making.callback(note_guards, compilation, context)

    def note_guards(compilation: Compilation, context: Any) -> None:
        compilation.is_dynamic = any(".size()" in guard for guard in context.shape_env_guards)

    def end(event: Any) -> None:
        making.close()

    def forget(remove: Callable[[Any], None], callback: Any) -> None:
        with suppress(ValueError):  # torch.compiler.reset() has removed it.
            remove(callback)

    with ExitStack() as stack:
        try:
            from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler
            from torch._guards import CompileContext

            of_a_function, current_context = CallbackTrigger.DYNAMO, CompileContext.get
            # What the callbacks will read is tried now, where its absence does no harm.
            CallbackArgs(callback_trigger=of_a_function, compile_id="0/0")
            CompileContext(None).shape_env_guards.clear()
            stack.callback(forget, callback_handler.remove_start_callback, start)
            stack.callback(forget, callback_handler.remove_end_callback, end)
            callback_handler.register_end_callback(end)
            callback_handler.register_start_callback(start)
            listeners = callback_handler.start_callbacks
        except (ImportError, AttributeError, TypeError):
            stack.enter_context(otherwise())
            listeners = [start]
        yield lambda: start not in listeners


class FixedDtypes(nn.Module):
    """A module some of whose buffers follow it to a device, but not to a dtype. A parent's `to()`,
    `half()` and the like reach a child through `_apply` alone."""

    def _fixed_buffers(self) -> Sequence[str]:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = {name: getattr(self, name) for name in self._fixed_buffers()}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, old in before.items():
            device = getattr(self, name).device
            new = torch.zeros_like(old, device=device) if old.is_meta else old.to(device)
            setattr(self, name, new)
        return self
