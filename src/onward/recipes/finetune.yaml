# Fine-tune a Hugging Face causal language model on the answers in your JSON Lines file.
build: onward.recipes.finetune.build

data:
  path: null  # required: {"messages": [...]} or {"prompt": ..., "completion": ...} on each line
  held_out: 0.1  # a random share, for validation
  validation_path: null  # a file to validate on instead
  max_length: 512  # in tokens; a longer example loses its end

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # on the Hub, or a folder
  revision: null  # a commit on the Hub, to be sure of the same tokenizer at a resume
  template: null  # a Jinja file, to replace the model's chat template
  dropout: false  # with it, the update depends on how a step is cut into batches

optimizer:
  lr: 1e-4
  betas: [0.9, 0.99]
  weight_decay: 0.0

schedule:
  warmup_steps: 5
  min_lr: 1e-5

sampling:  # for results/samples
  prompt: null  # by default, the first held-out question
  max_tokens: 64
  temperature: 0

training:
  deterministic: true
  max_steps: 40
  batch_size: 8
  grad_clip_max_norm: 1.0
  rec_results_freq: 20
  summary_freq: 5
  print_stats_freq: 5
  save_network_freq: 20
  keep_checkpoints: 1
  best_metric: validation/loss
