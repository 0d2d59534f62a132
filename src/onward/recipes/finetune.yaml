# Fine-tune a Hugging Face causal language model on the answers in your file of conversations.
build: onward.recipes.finetune.build

data:
  path: null  # required: JSON Lines, JSON or Parquet, with messages or in Alpaca's or ShareGPT's form
  held_out: 0.1  # a random share, for validation
  validation_path: null  # a file to validate on instead
  max_length: 512  # in tokens; a longer example loses its end
  ignore_keys: []  # keys to train without, such as [images] or [rejected]
  skip_bad: false  # leave out the examples that would be refused, with a warning

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # on the Hub, or a folder
  revision: null  # a commit on the Hub, to be sure of the same tokenizer at a resume
  template: null  # a Jinja file, to replace the model's chat template
  dropout: false  # with it, the update depends on how a step is cut into batches
  thinking: null  # true or false sets the template's thinking mode; null follows each answer
  date: "2026-01-01"  # what the template is told that today is

lora:
  rank: null  # such as 16, to train only an adapter
  alpha: null  # by default, twice the rank
  dropout: 0.0
  modules: all-linear  # or names, such as [q_proj, v_proj]
  base_dtype: float32  # or bfloat16, which halves the frozen model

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
  save_frozen_once: true  # with LoRA, a checkpoint holds only the adapter and its optimizer's state
  best_metric: validation/loss
