# Discrete flow matching on the characters of a text file, by default Tiny Shakespeare.
build: onward.recipes.flow.build

data:
  path: null  # any text file; null downloads Tiny Shakespeare
  held_out: 0.1  # the end of the text, for validation
  alphabet_from: null  # with weights that were trained on another text, that text
  prompted: 0.25  # the share of training windows whose beginning is given, as a prompt is

flow:
  source: mask  # or uniform
  power: 1  # a token is clean with probability t ** power
  loss: cross_entropy  # or kl
  steps: 64  # of the sampler

model:
  layers: 3
  heads: 3
  width: 96
  context: 64
  dropout: 0.0

optimizer:
  lr: 4e-3
  betas: [0.9, 0.99]
  weight_decay: 0.01

schedule:
  warmup_steps: 100
  min_lr: 1e-4

sampling:  # for results/samples
  prompt: null
  max_tokens: 160
  temperature: 0.8

training:
  deterministic: true
  max_steps: 3000
  batch_size: 16
  grad_clip_max_norm: 1.0
  rec_results_freq: 1000
  summary_freq: 50
  save_network_freq: 250
  best_metric: validation/bound
