"""What callbacks switch during a run that no state dict holds: frozen parameters, modules in eval
mode, and added parameter groups.

Only changes since the start are saved, so that an edit to the script still takes effect.
"""

from collections.abc import Mapping
from typing import Any

from onward.state.train_state import TrainState
from onward.torchutil.modules import bare_name, set_modes
from onward.torchutil.optimizers import by_name, parameters_of


class CallbackChanges:
    def __init__(self, state: TrainState) -> None:
        self._model, self._optimizers = state.model, by_name(state.optimizer)
        self._start = self._switches()
        self._groups = {name: len(item.param_groups) for name, item in self._optimizers.items()}

    def _parameters(self) -> dict[str, Any]:
        return {
            bare_name(self._model, k): parameter for k, parameter in self._model.named_parameters()
        }

    def _modules(self) -> dict[str, Any]:
        return {bare_name(self._model, k): module for k, module in self._model.named_modules()}

    def _switches(self) -> dict[str, dict[str, bool]]:
        return {
            "requires_grad": {name: w.requires_grad for name, w in self._parameters().items()},
            "training": {name: module.training for name, module in self._modules().items()},
        }

    def state_dict(self) -> dict[str, Any]:
        names = {id(parameter): name for name, parameter in self._parameters().items()}
        changed: dict[str, Any] = {
            kind: {name: on for name, on in now.items() if self._start[kind].get(name) != on}
            for kind, now in self._switches().items()
        }
        changed["groups"] = {
            name: [
                [names.get(id(parameter)) for parameter in group["params"]]
                for group in optimizer.param_groups[self._groups[name] :]
            ]
            for name, optimizer in self._optimizers.items()
        }
        return changed

    def load_state_dict(self, saved: Mapping[str, Any], *, apply: bool) -> None:
        """Without `apply` the state has these changes already, and they are only kept track of."""
        parameters, modules = self._parameters(), self._modules()
        for kind in self._start:
            self._start[kind] |= {name: not on for name, on in saved[kind].items()}
        for name, optimizer in self._optimizers.items():
            held = {id(parameter) for parameter in parameters_of(optimizer)}
            for group in saved["groups"].get(name, []):
                members = [parameters[key] for key in group if key in parameters]
                if any(id(parameter) in held for parameter in members):
                    self._groups[name] -= 1
                elif members:  # Its hyperparameters come with the optimizer's state.
                    optimizer.add_param_group({"params": members})
        if apply:
            for name in saved["requires_grad"].keys() & parameters.keys():
                parameters[name].requires_grad_(saved["requires_grad"][name])
            set_modes([(m, saved["training"].get(name, m.training)) for name, m in modules.items()])
