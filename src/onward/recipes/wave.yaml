# Solve the wave equation with loss terms that are weighted by their neural tangent kernels.
build: onward.recipes.wave.build
revision: 2

data:
  interior_points: 768
  edge_points: 64

model:
  features: 16
  scales: [4.0, 8.0]  # of the random frequencies in x and in t, whose ratio is the wave's speed
  width: 16
  depth: 3

optimizer:
  lr: 3e-3

gauss_newton:  # With null, or above 20,000 parameters, it is Adam in float32 on a cosine schedule.
  adam_steps: 50
  damping: 1e-5
  memory: 0.7

training:
  deterministic: true
  max_steps: 600
  rec_results_freq: 100
  rec_constraint_freq: 600
  summary_freq: 10
  print_stats_freq: 50
  save_network_freq: 100
  ntk:
    use_ntk: true
    run_freq: 50
    save_name: ntk_weights
