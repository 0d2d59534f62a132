# Solve Poisson's equation with a steep layer in weak form, on three elements.
build: onward.recipes.poisson.build

data:
  elements:
    edges: [-1, -0.1, 0.1, 1]
    functions: 60  # test functions in each element
    points: 80  # points of integration in each element
  # Test functions vanish where elements meet, so they can't see a kink there. These lie across.
  joints:
    edges: [-0.5, 0, 0.5]
    functions: 4
    points: 48

model:
  width: 20
  depth: 4
  frequency: 10.0  # scales x, and so the first layer's frequencies

optimizer:
  lr: 2e-3
  adam_steps: 1000
  iterations: 20  # of L-BFGS, in each later step
  history: 300

training:
  deterministic: true
  test_function: legendre
  use_quadratures: true
  max_steps: 1300
  rec_results_freq: 250
  rec_constraint_freq: 1000
  summary_freq: 20
  save_network_freq: 100
