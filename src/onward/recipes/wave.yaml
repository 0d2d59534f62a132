# Solve the wave equation with loss terms that are weighted by their neural tangent kernels.
build: onward.recipes.wave.build

data:
  interior_points: 256
  edge_points: 64

model:
  features: 64
  scales: [8.0, 16.0]  # of the random frequencies in x and in t, whose ratio is the wave's speed
  width: 64
  depth: 2

optimizer:
  lr: 3e-3

training:
  deterministic: true
  max_steps: 8000
  rec_results_freq: 2000
  rec_constraint_freq: 4000
  summary_freq: 250
  print_stats_freq: 500
  ntk:
    use_ntk: true
    run_freq: 250
    save_name: ntk_weights
