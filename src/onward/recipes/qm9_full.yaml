# The qm9 recipe at full size, for a GPU: 100,000 molecules. Not run at this size, and not tuned.
build: onward.recipes.qm9.build
defaults:
  - qm9

data:
  held_out: 0.1
  train_size: 100000

model:
  width: 256
  vectors: 64
  heads: 16
  layers: 6
  radial: 64

optimizer:
  lr: 1e-3

schedule:
  warmup_steps: 2000

training:
  max_steps: 300000
  batch_size: 96
  rec_results_freq: 5000
  summary_freq: 500
  print_stats_freq: 500
  save_network_freq: 5000
