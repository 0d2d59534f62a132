# Pre-train a small Llama on a mixture of packed sources, and cool it down in a fork.
build: onward.recipes.pretrain.build

data:
  tokenizer: null  # a name on the Hugging Face Hub, or a folder; null makes each byte a token
  end_token: null  # the id that ends a document; by default the tokenizer's eos_token_id
  # Any number of sources. A path names text, JSON Lines or token files. These three need none:
  # they are Tiny Shakespeare, and the standard library and the reference manual of your Python.
  # A held-out share is a validation set with the source's name.
  sources:
    plays: {path: null, weight: 5, held_out: 0.05, split: paragraph}
    code: {path: null, weight: 4, held_out: 0.01}
    manual: {path: null, weight: 1}

model:
  layers: 3
  heads: 4
  width: 96
  context: 128  # the tokens in a row
  dropout: 0.0

optimizer:
  lr: 3e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1

schedule:
  warmup_steps: 50
  cooldown_steps: 0  # the rate falls to 0 over this many last steps

training:
  deterministic: true
  max_steps: 800
  batch_size: 8
  grad_agg_schedule: {200: 2, 600: 3}  # batches in a step: 1 at first, and then these
  grad_clip_max_norm: 1.0
  rec_results_freq: 200
  summary_freq: 50
  save_network_freq: 100
  keep_every: 400  # checkpoints to fork from
