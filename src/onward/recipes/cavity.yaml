# Solve the Navier–Stokes equations in a cavity with a sliding lid, at a Reynolds number of 100.
build: onward.recipes.cavity.build

data:
  interior_points: 384
  wall_points: 192

model:
  width: 16
  depth: 4

optimizer:
  damping: 1e-2
  memory: 0.8

training:
  deterministic: true
  max_steps: 500
  rec_results_freq: 100
  rec_constraint_freq: 500
  summary_freq: 10
  print_stats_freq: 50
  save_network_freq: 100
