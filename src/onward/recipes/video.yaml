# Train one small denoiser on both the images and the videos in a folder of yours.
build: onward.recipes.video.build

data:
  path: null  # required: a folder of images or videos, or both
  size: 256  # pictures are scaled down until their shorter side is at most this
  max_frames: 300  # from the start of each video
  crop: 32  # the side of a patch
  frames: 4  # in a clip
  noise: 25  # its standard deviation, out of 255
  epoch: 1024  # patches
  held_out: 0.2  # of each picture's width
  held_out_patches: 256

model:
  width: 32
  layers: 4

optimizer:
  lr: 4e-3
  weight_decay: 0.01

schedule:
  warmup_steps: 50
  min_lr: 0

training:
  deterministic: true
  max_steps: 1600
  batch_size: 8
  rec_results_freq: 400
  summary_freq: 50
  save_network_freq: 200
  best_metric: validation/loss
