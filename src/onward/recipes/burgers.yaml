# Solve Burgers' equation through its shock, by Gauss–Newton on points that follow the residual.
build: onward.recipes.burgers.build
revision: 2

data:
  points: 1024
  resample_every: 1
  adapt:  # null leaves the points as they are drawn
    pool: 6
    power: 2.0
  focus: 0.0  # above 0, the points crowd towards x = 0, which takes knowing the solution

model:
  width: 16
  depth: 5

optimizer:
  adam_steps: 0
  lr: 5e-3  # of those Adam steps
  # With either of these, L-BFGS takes the place of Gauss–Newton.
  iterations: null
  history: null

gauss_newton:
  damping: 1e-2
  memory: 0.8

training:
  deterministic: true
  max_steps: 2000
  rec_results_freq: 250
  rec_constraint_freq: 1000
  summary_freq: 10
  print_stats_freq: 50
  save_network_freq: 100
