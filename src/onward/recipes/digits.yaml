# Classify scikit-learn's handwritten digits with a small CNN. Needs no download.
build: onward.recipes.digits.build

data:
  held_out: 0.2
  shift: 0.6  # the largest random shift, in pixels
  noise: 0.05

model:
  width: 32
  dropout: 0.2

optimizer:
  lr: 3e-3
  weight_decay: 0.01

training:
  deterministic: true
  max_steps: 1000
  batch_size: 64
  rec_results_freq: 200
  summary_freq: 20
  save_network_freq: 200
  best_metric: validation/accuracy
  best_mode: max
