# Solve the Allen–Cahn equation, whose solution separates into phases with sharp fronts.
build: onward.recipes.allen_cahn.build

data:
  interior_points: 1024
  edge_points: 48
  adapt: null  # such as {pool: 4}
  causal: null  # such as {slabs: 32, tolerance: 1.0}

model:
  width: 16
  depth: 5

optimizer:
  damping: 1e-2
  memory: 0.8

training:
  deterministic: true
  max_steps: 1000
  rec_results_freq: 200
  rec_constraint_freq: 500
  summary_freq: 10
  print_stats_freq: 50
  save_network_freq: 100
