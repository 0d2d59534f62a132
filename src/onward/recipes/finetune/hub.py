"""Loading a Hugging Face model without running its code, and saving one."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from onward import Callback, Run
from onward.distributed import World, is_sharded
from onward.errors import InputError, WriteError, needs_extra, some
from onward.files import replace_folder

with needs_extra("recipes"):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from transformers.utils.logging import disable_progress_bar


def load_pretrained(name: str, revision: str | None) -> tuple[Any, Any]:
    """The model, in float32, and its tokenizer."""
    # Or transformers would ask a service on the Hub to convert a model that has only pickles.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    if sys.stderr is None or not sys.stderr.isatty():
        disable_progress_bar()
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    try:
        config = AutoConfig.from_pretrained(name, **options)
        # A config may name a file of weights, and that overrules use_safetensors.
        named = getattr(config, "transformers_weights", None)
        if named and ".safetensors" not in named:
            raise ValueError(f"its weights are in {named}")
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
        )
        (model, report), tokenizer = loaded, AutoTokenizer.from_pretrained(name, **options)
        if report["missing_keys"]:
            raise ValueError(f"it has no weights for {some(sorted(report['missing_keys']))}")
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Could not load the model {name!r}: {cause}. model.name is a causal language model "
            "with safetensors weights and no code of its own: a name on the Hugging Face Hub or, "
            "offline, a folder."
        ) from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What is made up when the files lack.
        raise InputError(f"{name} has no tokenizer. Save it there with save_pretrained().")
    return model, tokenizer


class Export(Callback):
    """At the end, writes the model and its tokenizer to results/model, for `from_pretrained`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def on_fit_end(self, run: Run) -> None:
        if run.run_dir is None:
            return
        model: Any = run.state.model
        folder = run.run_dir / "results" / "model"
        whole: dict[int, Any] = {}  # by identity, so that tied weights stay tied
        weights = {}
        for name, weight in model.state_dict(keep_vars=True).items():
            if id(weight) not in whole:
                part = weight.detach()
                whole[id(weight)] = part.full_tensor().cpu() if is_sharded(part) else part
            weights[name] = whole[id(weight)]
        World.on_host().on_first(lambda: self._write(model, weights, folder))

    def _write(self, model: Any, weights: dict[str, Any], folder: Path) -> None:
        try:
            with replace_folder(folder) as draft:
                model.save_pretrained(draft, state_dict=weights)
                self._tokenizer.save_pretrained(draft)
        except SafetensorError as error:
            raise WriteError(f"Could not write {folder}: {error}.") from error
        print(f"The model is in {folder}, for from_pretrained().", flush=True)
