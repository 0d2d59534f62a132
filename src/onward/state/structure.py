"""Changes to what the parameters are. A resume rebuilds pruning and added parameter groups; for
anything else it has only the script and `on_fit_start`."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.nn.utils import prune

from onward.checkpoint.layout import Layout, layout
from onward.state.inventory import Inventory
from onward.torchutil.modules import bare_name
from onward.torchutil.optimizers import by_name

_UNPRUNED, _MASK = "_orig", "_mask"


class Structure:
    """The parameters as the fit began with them."""

    def __init__(self, inventory: Inventory) -> None:
        optimizers = by_name(inventory.state.optimizer)
        self._groups = {name: len(item.param_groups) for name, item in optimizers.items()}
        self.accept(inventory)

    def accept(self, inventory: Inventory) -> None:
        """Take the parameters as they are now for what a resume will be given."""
        self._layout, self._members = _parameter_layout(inventory), self._built_members(inventory)

    def lost_at_a_resume(self, inventory: Inventory) -> list[str]:
        """The parameters that have come, gone, changed their shape or dtype, or changed group."""
        now = _parameter_layout(inventory)
        changed = [
            name for name in {**now, **self._layout} if now.get(name) != self._layout.get(name)
        ]
        moved = sorted(name for *_, name in self._members ^ self._built_members(inventory))
        return [*dict.fromkeys(changed + moved)]

    def _built_members(self, inventory: Inventory) -> set[tuple[str, int, str]]:
        return {
            (name, place, inventory.names[id(parameter)].removesuffix(_UNPRUNED))
            for name, optimizer in by_name(inventory.state.optimizer).items()
            for place, group in enumerate(optimizer.param_groups[: self._groups.get(name, 0)])
            for parameter in group["params"]
        }

    def added_groups(self, inventory: Inventory) -> dict[str, list[list[str]]]:
        return {
            name: [
                [inventory.names[id(parameter)] for parameter in group["params"]]
                for group in optimizer.param_groups[self._groups.get(name, 0) :]
            ]
            for name, optimizer in by_name(inventory.state.optimizer).items()
        }

    def add_groups(self, inventory: Inventory, added: Mapping[str, Any]) -> None:
        for name, optimizer in by_name(inventory.state.optimizer).items():
            held = {id(p) for group in optimizer.param_groups for p in group["params"]}
            for group in added.get(name, []):
                members = [
                    inventory.parameters[key] for key in group if key in inventory.parameters
                ]
                if any(id(parameter) in held for parameter in members):
                    self._groups[name] -= 1
                elif members:  # Its hyperparameters come with the optimizer's state.
                    optimizer.add_param_group({"params": members})


def _parameter_layout(inventory: Inventory) -> Layout:
    saved = {
        name.removesuffix(_UNPRUNED): parameter
        for name, parameter in inventory.parameters.items()
        if inventory.is_in_a_state_dict(name, parameter) or name.startswith("unnamed/")
    }
    return layout(saved)


def prune_as_saved(root: nn.Module, saved: Collection[str]) -> None:
    """Put torch's pruning where the `saved` state dict has it, and take it off elsewhere. The masks
    come with the state dict."""
    for path, module in root.named_modules():
        prefix = f"{bare_name(root, path)}.".removeprefix(".")
        for name, _ in [*module.named_parameters(recurse=False)]:
            base = name.removesuffix(_UNPRUNED)
            was_pruned = prefix + base + _UNPRUNED in saved and prefix + base + _MASK in saved
            if was_pruned and name == base:
                prune.identity(module, name)
            elif name != base and hasattr(module, base + _MASK) and prefix + base in saved:
                prune.remove(module, base)
