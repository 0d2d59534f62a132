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
  adam_steps: 1000
  iterations: 20  # of L-BFGS, in each later step
  history: 500

training:
  max_steps: 1400
  rec_results_freq: 100
  rec_constraint_freq: 1000
  summary_freq: 20
  print_stats_freq: 50
  save_network_freq: 50
