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


def load_pretrained(name: str, revision: str | None, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model and its tokenizer."""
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
            name, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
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
    """At the end, writes a folder for `from_pretrained`, with the tokenizer: results/model, or
    results/adapter if there is an `adapter`, which is peft's wrapper around the model."""

    def __init__(self, tokenizer: Any, adapter: Any = None) -> None:
        self._tokenizer, self._adapter = tokenizer, adapter

    def on_fit_end(self, run: Run) -> None:
        if run.run_dir is None:
            return
        model: Any = run.state.model
        if self._adapter is None:
            weights = model.state_dict(keep_vars=True)
        else:
            weights = {name: p for name, p in self._adapter.named_parameters() if p.requires_grad}
        folder = run.run_dir / "results" / ("model" if self._adapter is None else "adapter")
        whole = _gathered(weights)
        World.on_host().on_first(lambda: self._write(model, whole, folder))

    def _write(self, model: Any, weights: dict[str, Any], folder: Path) -> None:
        try:
            with replace_folder(folder) as draft:
                if self._adapter is None:
                    model.save_pretrained(draft, state_dict=weights)
                else:  # By default, peft asks the Hub whether the embeddings were resized.
                    self._adapter.save_pretrained(
                        str(draft), state_dict=weights, save_embedding_layers=False
                    )
                    model.generation_config.save_pretrained(draft)
                self._tokenizer.save_pretrained(draft)
        except SafetensorError as error:
            raise WriteError(f"Could not write {folder}: {error}.") from error
        print(f"The {folder.name} is in {folder}, for from_pretrained().", flush=True)


def _gathered(weights: dict[str, Any]) -> dict[str, Any]:
    whole: dict[int, Any] = {}  # by identity, so that tied weights stay tied
    for weight in weights.values():
        if id(weight) not in whole:
            part = weight.detach()
            whole[id(weight)] = part.full_tensor().cpu() if is_sharded(part) else part
    return {name: whole[id(weight)] for name, weight in weights.items()}
