# @package _global_
# The paper's smallest model, batch and optimiser, for a GPU. It has never been run to its end.
defaults:
  - _self_
  - /method: diffusion
  - override /data: files
  - override /optim: adamw

imports: [countdown.py]
data:
  train: problems/train.jsonl
  valid: problems/test.jsonl
  prompt_field: input
  response_field: output
  tokenizer: chars
model:
  length: 64
  hidden_size: 384
  n_blocks: 3
  n_heads: 12
  dropout: 0.1
loader:
  batch_size: 1024
optim:
  lr: 3e-4
trainer:
  val_check_interval: 5000
checkpointing:
  every_n_steps: 5000
validation:
  num_samples: 0
eval:
  reward: reaches_target
