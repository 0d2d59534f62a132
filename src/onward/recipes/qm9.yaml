# Predict a property of QM9's molecules with an SE(3)-equivariant attention network.
build: onward.recipes.qm9.build

data:
  path: null  # the .tar.bz2, a folder of .xyz, an .sdf beside its .csv, or an .npz; null downloads
  target: homo  # mu, alpha, homo, lumo, gap, r2, zpve, U0, U, H, G or Cv
  held_out: 0.1667  # the last sixth
  train_size: null  # train on at most this many
  uncharacterized: null  # the list of molecules to leave out; null finds it, false keeps them

model:
  width: 64
  vectors: 32
  heads: 8
  layers: 4
  radial: 32
  cutoff: 5.0  # Å

optimizer:
  lr: 3e-3
  momentum: 0.95
  weight_decay: 0.01

schedule:
  warmup_steps: 100
  min_lr: 0

training:
  deterministic: true
  max_steps: 3000
  batch_size: 32
  grad_clip_max_norm: 1.0
  rec_results_freq: 500
  summary_freq: 50
  save_network_freq: 250
  best_metric: validation/mae
