# Solve Burgers' equation through its shock with a physics-informed network, by Adam and L-BFGS.
build: onward.recipes.burgers.build

data:
  points: 2048
  focus: 4.0  # how strongly the points crowd towards x = 0; 0 spreads them evenly
  resample_every: 25

model:
  width: 20
  depth: 4

optimizer:
  lr: 5e-3
  adam_steps: 500
  iterations: 20  # of L-BFGS, in each later step
  history: null  # all of it, as a dense matrix, which 1,341 parameters can afford

training:
  deterministic: true
  max_steps: 750
  rec_results_freq: 50
  rec_constraint_freq: 500
  summary_freq: 10
  print_stats_freq: 25
  save_network_freq: 50
