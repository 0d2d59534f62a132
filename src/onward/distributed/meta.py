"""Giving a model that was built on the meta device its memory and its first values, shard by shard.

The values come from the modules' own `reset_parameters` and `init_weights`. Each random tensor is
drawn in full and then cut, so they are the same in every layout, and no two shards repeat each
other. Memory is marked first, which shows afterwards what nobody has written.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from onward.distributed.shards import is_sharded, like, local
from onward.distributed.spread import fsdp_modules
from onward.distributed.world import World
from onward.errors import InputError, some, warn
from onward.torchutil import private_meshes, rng
from onward.torchutil.placements import sharding_of
from onward.torchutil.private import FixedDtypes

_RESETS = ("reset_parameters", "_reset_parameters")  # torch's attention has the second.
_MARK = 0xA5
"""What each byte of an unset tensor is, if its dtype can't hold NaN."""
_REMEDY = (
    "Set it in a method reset_parameters() of its module, or in an init_weights() of the model, "
    "which Onward calls."
)
_awaited: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
"""The names of a model's tensors that only a checkpoint or init_from can still fill."""
_only_reset: WeakSet[nn.Module] = WeakSet()


def materialise(
    modules: Sequence[nn.Module], optimizers: Iterable[Any], device: torch.device, seed: int
) -> None:
    """Each parameter stays the object that the optimizers hold. Every rank calls this."""
    if not (models := [module for module in modules if _is_on_meta(module)]):
        return
    entries = (entry for item in optimizers for entry in getattr(item, "state", {}).values())
    if any(getattr(it, "is_meta", False) for entry in entries for it in dict(entry).values()):
        raise InputError(
            "The optimizer has made its state on the meta device. Before building it, call "
            "model.to_empty(device=device) and initialise the model."
        )
    shapes = [tuple(p.shape for p in model.parameters()) for model in models]
    if len({*filter(None, shapes)}) < len([*filter(None, shapes)]):
        warn(
            "Two modules of the same shape are on the meta device, and each gets random weights of "
            "its own. If one is a copy of the other, such as a teacher, load the other's state "
            "dict into it in a callback's on_fit_start, where run.step is 0."
        )
    with rng.preserved(device), torch.no_grad():
        rng.seed_all(seed % 2**64, device)
        for model in models:
            _materialise(model, device)


def require_values(modules: Iterable[nn.Module]) -> None:
    """Call this on every rank before a model is used, once nothing more will be loaded."""
    for model in [module for module in modules if module in _awaited]:
        if unset := _unset(model, _awaited[model]):
            raise InputError(
                f"The model was built on the meta device, and nothing has given {some(unset)} a "
                f"value. {_REMEDY} Or pass weights as init_from."
            )
        del _awaited[model]


def was_only_reset(model: nn.Module) -> bool:
    """Whether it was materialised without any `init_weights`."""
    return model in _only_reset


def _is_on_meta(model: nn.Module) -> bool:
    # accelerate leaves on the meta device what its hooks fetch for each pass.
    return any(tensor.is_meta for _, tensor in _tensors(model)) and not any(
        hasattr(module, "_hf_hook") for module in model.modules()
    )


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()


def _materialise(model: nn.Module, device: torch.device) -> None:
    names = {name for name, tensor in _tensors(model) if tensor.is_meta}
    begun = {it for it in model.modules() if any(tensor.is_meta for _, tensor in _tensors(it))}
    # Initialising a module that has real parameters too would overwrite those.
    blank = {module for module in begun if all(p.is_meta for p in module.parameters())}
    having: list[Any] = [it for it in _children_first(model, set()) if _method(it, "init_weights")]
    initialised = [module for module in having if module in blank]
    _allocate(model, device)
    before = {id(parameter): parameter for parameter in model.parameters()}
    with private_meshes.intercepting(_drawing_in_full):
        for module in _children_first(model, set()):
            if module in blank and (reset := _method(module, *_RESETS)):
                _reset(module, reset)
        for module in initialised:
            module.init_weights()
    if skipped := [type(it).__name__ for it in having if it in begun and it not in blank]:
        warn(
            f"Only a part of {some(skipped)} is on the meta device. Its init_weights() would "
            "overwrite the rest, so it isn't called, and that part has PyTorch's default values."
        )
    elif not initialised:
        _only_reset.add(model)
    if new := [name for name, p in model.named_parameters() if id(p) not in before]:
        raise InputError(
            f"Initialising the model has replaced the parameter {some(new)}, so the optimizer "
            "doesn't have it. Change it in place, as torch.nn.init does."
        )
    unset, saved = _unset(model, names), model.state_dict(keep_vars=True).values()
    loadable, tensors = {*map(id, saved)}, dict(_tensors(model))
    lost = [name for name in unset if id(tensors[name]) not in loadable]
    if lost := lost + _still_on_meta(model):
        raise InputError(
            f"The model was built on the meta device, so {some(lost)} has no value, and no "
            f"checkpoint holds it. {_REMEDY}"
        )
    if unset:
        _awaited[model] = {*unset}


def _allocate(model: nn.Module, device: torch.device) -> None:
    sharded = fsdp_modules([model])
    shards = (shard for module in sharded for shard in private_meshes.fsdp_shards(module))
    offloaded = {id(shard.parameter) for shard in shards if shard.is_offloaded}
    for _, tensor in [*_tensors(model)]:
        if tensor.is_meta:
            home = torch.device("cpu") if id(tensor) in offloaded else device
            made = _marked(torch.empty_like(tensor, device=home))
            if isinstance(tensor, nn.Parameter):
                made = nn.Parameter(made, tensor.requires_grad)
            vars(made).update(vars(tensor))
            torch.utils.swap_tensors(tensor, made)  # Unlike to_empty, this keeps weights tied.
    for module in model.modules():
        if isinstance(module, FixedDtypes):
            for buffer in map(module.get_buffer, module._fixed_buffers()):  # They count from 0.
                if _is_unset(buffer):
                    buffer.zero_()
    for module in sharded:
        module.to(non_blocking=False)  # After any conversion, FSDP2 finds and pads its shards anew.


def _marked(tensor: Tensor) -> Tensor:
    part = local(tensor)
    if _holds_nan(part):
        part.fill_(math.nan)
    else:
        part.as_strided((part.numel(),), (1,)).view(torch.uint8).fill_(_MARK)
    return tensor


def _holds_nan(tensor: Tensor) -> bool:
    return tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() > 1)


def _is_unset(tensor: Tensor) -> bool:
    if (part := local(tensor)).is_meta or not part.numel():
        return part.is_meta
    if _holds_nan(part):
        return bool(part.isnan().any())
    return bool((part.reshape(-1).view(torch.uint8) == _MARK).all())


def _unset(model: nn.Module, names: Collection[str]) -> list[str]:
    """Those of `names` that have no value yet on some rank."""
    mine = [name for name, tensor in _tensors(model) if name in names and _is_unset(tensor)]
    return sorted({name for theirs in World.on_host().gather(mine) for name in theirs})


def _still_on_meta(model: nn.Module) -> list[str]:
    """The meta tensors that are plain attributes, and neither parameters nor buffers."""
    return [
        f"{prefix}.{key}".removeprefix(".")
        for prefix, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta
    ]


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    """The order in which constructors usually initialise them."""
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def _method(module: nn.Module, *names: str) -> Callable[[], object] | None:
    """The first of those methods that the module has and that needs no argument."""
    for method in (getattr(module, each, None) for each in names):
        if inspect.ismethod(method):
            try:
                inspect.signature(method).bind()
            except TypeError:
                continue
            return method
    return None


def _reset(module: nn.Module, reset: Callable[[], object]) -> None:
    """Call `reset` while the module's own parameters are whole. Writing to a row of a DTensor, as
    an Embedding does for its padding, would change only a copy."""
    own = module.named_parameters(recurse=False)
    sharded = {name: parameter for name, parameter in own if is_sharded(parameter)}
    for name, parameter in sharded.items():
        setattr(module, name, nn.Parameter(_marked(_in_full(parameter)), requires_grad=False))
    reset()
    for name, parameter in sharded.items():
        part = _own_part(getattr(module, name).detach(), parameter)
        if not _is_unset(part):  # Otherwise another module may have set it, to which it is tied.
            local(parameter).copy_(part)
        setattr(module, name, parameter)


def _drawing_in_full(operator: Any, args: Any, kwargs: Any) -> Any:
    """On a CPU, DTensor draws each part from the rank's generator as if it were the only one."""
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    if not (is_random and args and is_sharded(sharded := args[0])):
        return operator(*args, **kwargs)
    name = operator.__name__.partition(".")[0]
    if not name.endswith(("_", "_like")) or any(map(is_sharded, args[1:])):
        return operator(*args, **kwargs)  # It draws by its input's values.
    part = _own_part(operator(_in_full(sharded), *args[1:], **kwargs), sharded)
    if name.endswith("_like"):
        return like(sharded, part.clone(memory_format=torch.contiguous_format))
    local(sharded).copy_(part)
    return sharded


def _in_full(sharded: Any) -> Tensor:
    device = sharded.device_mesh.device_type  # An offloaded one draws as the others do.
    return torch.empty(sharded.shape, dtype=sharded.dtype, device=device)


def _own_part(full: Tensor, sharded: Any) -> Tensor:
    box = sharding_of(sharded).box
    part = full[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))]
    return part.reshape(local(sharded).shape)  # An empty part may have any shape.
