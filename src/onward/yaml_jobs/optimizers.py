"""The sections `optimizer` and `scheduler`: one of each, or several that share the loss."""

from fnmatch import fnmatchcase
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn

from onward.errors import InputError, some, suggest
from onward.yaml_jobs.targets import make, several


def make_optimizers(config: DictConfig, model: nn.Module) -> tuple[Any, Any]:
    """The TrainState's `optimizer` and `scheduler`."""
    if (sections := several(config.optimizer)) is None:
        optimizer = make(config.optimizer, "optimizer", model.parameters())
        scheduler = make(config.scheduler, "scheduler", optimizer) if config.scheduler else None
        return optimizer, scheduler
    shares, optimizers = _share_out(sections, model), {}
    for name, section in sections.items():
        arguments = OmegaConf.masked_copy(section, [str(key) for key in section if key != "params"])
        optimizers[name] = make(arguments, f"optimizer.{name}", shares[name])
    if (own := several(config.scheduler)) is None:
        own = dict.fromkeys(optimizers, config.scheduler) if config.scheduler else {}
    schedulers = []
    for name, section in own.items():
        if name not in optimizers:
            raise InputError(f"scheduler.{name} has no optimizer. {suggest(name, optimizers)}")
        schedulers.append(make(section, f"scheduler.{name}", optimizers[name]))
    return [*optimizers.values()], schedulers or None


def _share_out(sections: dict[str, DictConfig], model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """A parameter goes to the first optimizer whose `params` match its name, or else to the one
    that has no `params`."""
    left, shares = dict(model.named_parameters()), dict[str, list[nn.Parameter]]()
    if len([section for section in sections.values() if "params" not in section]) > 1:
        raise InputError(
            'All optimizers but one need `params`: patterns of names, such as "layers.*.weight".'
        )
    for name, section in sorted(sections.items(), key=lambda item: "params" not in item[1]):
        given = section.get("params", "*")
        shares[name] = []
        for pattern in map(str, given if isinstance(given, ListConfig) else [given]):
            if not (matches := [key for key in left if fnmatchcase(key, pattern)]):
                raise InputError(
                    f"optimizer.{name} has no parameter for {pattern!r}. "
                    f"Those that no other has taken are: {some(left, 20) or 'none'}."
                )
            shares[name] += map(left.pop, matches)
    if untrained := [name for name, parameter in left.items() if parameter.requires_grad]:
        raise InputError(
            f"No optimizer has {some(untrained)}. One without `params` takes all that are left."
        )
    return shares
