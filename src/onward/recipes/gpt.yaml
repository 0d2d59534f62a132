# Train a character-level transformer on a text file, by default Tiny Shakespeare.
build: onward.recipes.gpt.build

data:
  path: null  # any text file; null downloads Tiny Shakespeare
  held_out: 0.1  # the end of the text, for validation
  alphabet_from: null  # with weights that were trained on another text, that text

# This, the optimizer, the schedule and the batches are nanoGPT's setting for a CPU.
model:
  layers: 4
  heads: 4
  width: 128
  context: 64
  dropout: 0.0

optimizer:
  lr: 1e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1

schedule:
  warmup_steps: 100
  min_lr: 1e-4

sampling:  # for results/samples
  prompt: null
  max_tokens: 300
  temperature: 0.8

training:
  deterministic: true
  max_steps: 2000
  batch_size: 12
  grad_clip_max_norm: 1.0
  rec_results_freq: 500
  summary_freq: 50
  save_network_freq: 250
  best_metric: validation/loss
