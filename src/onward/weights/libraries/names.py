"""Finding a model's weights in a checkpoint whose names begin differently.

A LightningModule holds the model under a prefix such as "model.", beside a loss or metrics, and
transformers' heads do the like with their base model. The user may now pass the outer module or
the inner one, whichever was saved.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from onward.checkpoint.layout import layout, layout_differences
from onward.checkpoint.stats import is_record
from onward.errors import CheckpointError, some
from onward.torchutil.modules import bare_name, bare_state
from onward.weights.libraries import renaming
from onward.weights.libraries.saved import Foreign
from onward.weights.pickles import has_unread, not_plain


@dataclass(frozen=True)
class Match:
    weights: dict[str, Any]
    """Under the model's names. What a checkpoint needn't hold has the model's own value."""
    names: dict[str, str]
    """The model's name for each saved entry that it takes."""
    outside: list[str] = field(default_factory=list)
    """The saved entries that lie outside the model."""
    doubtful: list[str] = field(default_factory=list)
    """Those of them that no prefix sets apart, so that the model may be meant to have them."""


def match_names(foreign: Foreign, model: nn.Module) -> Match:
    target = _Target(model)
    if foreign.adapter is not None:
        names = renaming.adapter_names(foreign, model)
        given = {name: foreign.weights[saved] for saved, name in names.items()}
        tied = {target.ties[name] for name in given if name in target.ties}
        base = {name: it for name, it in target.state.items() if target.ties[name] not in tied}
        return Match(base | given, names)
    trials = _trials(foreign, foreign.weights, target)
    if foreign.library == "transformers" and all(trial.problems for trial in trials):
        for part in target.pretrained.values():
            trials += _trials(foreign, renaming.as_in_memory(foreign, part), target)
    match = _choose(foreign, trials, target).match
    _check_values(foreign, {name: match.weights[name] for name in match.names.values()}, target)
    return match


def identity_of(value: Any) -> Hashable:
    """The same for two entries of a checkpoint that were one tensor when it was saved."""
    if isinstance(value, Tensor) and value.layout == torch.strided and value.numel():
        return value.data_ptr(), value.shape, value.stride()
    return id(value)


class _Target:
    """What the matching needs to know of the model."""

    def __init__(self, model: nn.Module) -> None:
        live = {bare_name(model, k): v for k, v in model.state_dict(keep_vars=True).items()}
        self.model, self.state = model, bare_state(model)
        self.ties = {name: id(value) for name, value in live.items()}
        self.parameters = [name for name, it in live.items() if isinstance(it, nn.Parameter)]
        self.modules = {prefix for name in self.state for prefix in _prefixes_of(name)}
        self.pretrained = renaming.pretrained_parts(model)
        self.never_saved = renaming.never_saved(self.pretrained)
        self._live = live  # Keeps the ids from being used again.

    def prefixes(self) -> list[str]:
        """The prefixes under which the model has all its parameters, if only by a tie."""
        covered: dict[str, set[int]] = {"": set()}
        for name in self.parameters:
            for prefix in _prefixes_of(name):
                covered.setdefault(prefix, set()).add(self.ties[name])
        # A numbered layer is no wrapper's attribute.
        return [p for p, it in covered.items() if it == covered[""] and not _last_part(p).isdigit()]


@dataclass(frozen=True)
class _Trial:
    """The checkpoint's entries under one prefix, taken for the model's under another."""

    saved_prefix: str
    model_prefix: str
    match: Match
    problems: list[str]
    found: int
    """How many of the model's names it has."""


def _trials(foreign: Foreign, weights: Mapping[str, Any], target: _Target) -> list[_Trial]:
    trials = [_try(foreign, weights, target, "", "")]
    if not trials[0].problems:
        return trials
    for model_prefix in target.prefixes():
        inside = [name for name in target.state if name.startswith(model_prefix)]
        endings = {name.removeprefix(model_prefix) for name in inside}
        saved_prefixes = dict.fromkeys(
            p for name in weights for p in _prefixes_of(name) if name.removeprefix(p) in endings
        )
        # Where both sides have this attribute, it wasn't renamed, and a shorter pair has tried it.
        if model_prefix and _last_part(model_prefix) in map(_last_part, saved_prefixes):
            continue
        trials += [
            _try(foreign, weights, target, saved_prefix, model_prefix)
            for saved_prefix in saved_prefixes
            if saved_prefix or model_prefix
        ]
    return trials


def _try(
    foreign: Foreign,
    weights: Mapping[str, Any],
    target: _Target,
    saved_prefix: str,
    model_prefix: str,
) -> _Trial:
    names = {
        saved: model_prefix + saved.removeprefix(saved_prefix)
        for saved in weights
        if saved.startswith(saved_prefix) and not is_record(saved)
    }
    unknown = [saved for saved, name in names.items() if name not in target.state]
    doubtful = [] if saved_prefix or model_prefix else _set_apart(foreign, unknown, target)
    obsolete = [saved for saved in unknown if renaming.is_obsolete(names[saved], target.pretrained)]
    if foreign.library == "transformers" and target.pretrained:
        others = (saved for saved in unknown if _is_of_another_head(names[saved], target))
        doubtful = [saved for saved in dict.fromkeys([*doubtful, *others]) if saved not in obsolete]
    for saved in {*doubtful, *obsolete}:
        del names[saved]
    given = {name: weights[saved] for saved, name in names.items()}
    by_tie = {target.ties[name]: value for name, value in given.items() if name in target.ties}
    complete = dict(given)
    for name, own in target.state.items():
        if target.ties[name] in by_tie:
            complete.setdefault(name, by_tie[target.ties[name]])
        elif is_record(name) or name in target.never_saved or not name.startswith(model_prefix):
            complete[name] = own
    problems = layout_differences(layout(complete), layout(target.state), dtypes=False)
    outside = [name for name in weights if not (name.startswith(saved_prefix) or is_record(name))]
    match = Match(complete, names, outside + doubtful, doubtful)
    return _Trial(saved_prefix, model_prefix, match, problems, len(given.keys() & target.state))


def _set_apart(foreign: Foreign, unknown: list[str], target: _Target) -> list[str]:
    """A LightningModule may hold its layers itself, beside a loss. So the attributes that the model
    lacks are passed over, unless they were trained. A ModuleDict picks parts on purpose."""
    if not isinstance(target.model, nn.ModuleDict):
        if foreign.library != "Lightning":
            return []
        states = (saved.get("state") for saved in foreign.optimizers if isinstance(saved, Mapping))
        trained = sum(len(state) for state in states if isinstance(state, Mapping))
        if trained > len({target.ties[name] for name in target.parameters}):
            return []
    attributes = {name.partition(".")[0] for name in target.state}
    firsts = {name: name.partition(".")[0] for name in unknown}
    return [name for name, first in firsts.items() if not (first in attributes or first.isdigit())]


def _is_of_another_head(name: str, target: _Target) -> bool:
    """Pretrained folders have the parts for other tasks too, such as BERT's pooler. Those are whole
    modules, outside the numbered layers."""
    for prefix in _prefixes_of(name):
        if _last_part(prefix).isdigit():
            return False
        if prefix not in target.modules:
            return True
    return False


def _choose(foreign: Foreign, trials: list[_Trial], target: _Target) -> _Trial:
    fitting = [trial for trial in trials if trial.found and not trial.problems]
    if not fitting:
        nearest = max(trials, key=lambda trial: (trial.found, -len(trial.problems)))
        if not nearest.problems:  # The model has no weights.
            return nearest
        under = f" under {nearest.saved_prefix!r}" if nearest.saved_prefix else ""
        raise CheckpointError(
            f"The weights{under} in {foreign.path} don't fit the model: {some(nearest.problems)}."
            + _hint_at_base_model(nearest, target)
        )
    best = max(fitting, key=lambda trial: trial.found)
    # One module may have been saved under two names.
    rivals = {_tensors_taken(trial.match): trial for trial in fitting if trial.found == best.found}
    if len({trial.saved_prefix for trial in rivals.values()}) > 1:
        prefixes = [trial.saved_prefix for trial in rivals.values()]
        raise CheckpointError(
            f"{foreign.path} has weights that fit the model under each of "
            f"{some(map(repr, prefixes))}. Say which, by giving the model that name: "
            f"load_weights(nn.ModuleDict({{{prefixes[0].partition('.')[0]!r}: model}}), path)."
        )
    return best


def _tensors_taken(match: Match) -> frozenset[Hashable]:
    return frozenset(identity_of(match.weights[name]) for name in match.names.values())


def _hint_at_base_model(nearest: _Trial, target: _Target) -> str:
    if (whole := target.pretrained.get("")) is None or whole.base_model is whole:
        return ""
    base = whole.base_model_prefix
    lacking = [name for name in target.state if name not in nearest.match.weights]
    if not lacking or any(name.startswith(f"{base}.") for name in lacking):
        return ""
    return f" To train a new head, load the rest with load_weights(model.{base}, path)."


def _check_values(foreign: Foreign, given: Mapping[str, Any], target: _Target) -> None:
    if has_unread(given):
        raise not_plain(foreign.path)
    first: dict[int, str] = {}
    for name, value in given.items():
        if not isinstance(value, Tensor):
            continue
        if value.is_meta:
            raise CheckpointError(f"{foreign.path} has no values for {name}, only its shape.")
        twin = first.setdefault(target.ties[name], name)
        if identity_of(value) != identity_of(given[twin]) and not torch.equal(value, given[twin]):
            raise CheckpointError(
                f"The weights in {foreign.path} don't fit the model: it ties {name} to {twin}, "
                "and they were saved with different values."
            )


def _prefixes_of(name: str) -> list[str]:
    return ["", *(name[: at + 1] for at, letter in enumerate(name) if letter == ".")]


def _last_part(prefix: str) -> str:
    return prefix.removesuffix(".").rpartition(".")[2]
