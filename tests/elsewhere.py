"""Small runs of Lightning and of transformers' Trainer, which write their own checkpoints."""

import hashlib
import warnings

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, SAVED_AT, STEPS = 4, 3, 8  # An epoch has six steps.
_generator = torch.Generator().manual_seed(0)
POINTS = TensorDataset(*(torch.randn(24, width, generator=_generator) for width in (3, 2)))
TEXTS = [
    {"input_ids": tokens, "labels": tokens}
    for tokens in torch.randint(3, 20, (24, 6), generator=_generator)
]


def net(seed=0, width=5):
    """Layers 2 and 4 have the same shapes, so that a mix-up raises no error."""
    torch.manual_seed(seed)
    layers = [nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


class Lit(lightning.LightningModule):
    """Holds `parts` as attributes, and trains the one that `trained` names."""

    def __init__(self, optimizers=adamw, trained="model", settings=None, **parts):
        super().__init__()
        self.make_optimizers, self.trained = optimizers, trained
        for name, part in parts.items():
            setattr(self, name, part)
        if settings is not None:
            self.save_hyperparameters(settings, logger=False)

    def training_step(self, batch, index):
        return squared_error(getattr(self, self.trained), batch)

    def configure_optimizers(self):
        return self.make_optimizers(getattr(self, self.trained))


def fit_lightning(module, folder, *, weights_only=False, callbacks=(), resume=None, **options):
    """Trains `module` to the end, and returns the checkpoint that was written on the way."""
    saver = ModelCheckpoint(
        folder,
        "{step}",
        every_n_train_steps=options.pop("every", SAVED_AT),
        save_top_k=-1,
        save_weights_only=weights_only,
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_steps": STEPS, "accelerator": "cpu"} | quiet | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = lightning.Trainer(callbacks=[saver, *callbacks], **options)
        trainer.fit(module, DataLoader(POINTS, BATCH), ckpt_path=resume)
    return min(folder.glob("*.ckpt"), key=lambda path: int(path.stem.removeprefix("step=")))


def gpt2(seed=0, kind=None, **settings):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.GPT2Config(**sizes | plain | tokens | settings)
    return (kind or transformers.GPT2LMHeadModel)(config)


def mixtral(seed=0):
    """Saved with a tensor for each expert, under other names. Eleven sort wrongly as text."""
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=4,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=11,
        use_cache=False,
    )
    return transformers.MixtralForCausalLM(config)


def text_loss(model, batch):
    return model(**batch).loss


def fit_transformers(model, folder, **options):
    """Trains `model` to the end, and returns the checkpoint that was written on the way."""
    usual = {
        "max_steps": STEPS,
        "save_steps": SAVED_AT,
        "per_device_train_batch_size": BATCH,
        "train_sampling_strategy": "sequential",
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch",
    }
    arguments = transformers.TrainingArguments(
        str(folder), report_to=[], use_cpu=True, disable_tqdm=True, **usual | options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=TEXTS)
    trainer.model_accepts_loss_kwargs = False  # The model's own mean, as in `text_loss`.
    trainer.train()
    return folder / f"checkpoint-{SAVED_AT}"


def fingerprint(path):
    files = [path] if path.is_file() else sorted(filter(lambda p: p.is_file(), path.rglob("*")))
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in files}
