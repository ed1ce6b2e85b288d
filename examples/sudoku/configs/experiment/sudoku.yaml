# @package _global_
defaults:
  - puzzles
  - _self_
  - /method: mdlm

data:
  train: ${folder}/train.jsonl
  tokenizer: chars
model:
  length: 74  # BOS, the puzzle, the solution and EOS.
  hidden_size: 64
  n_blocks: 4
loader:
  batch_size: 32
  eval_batch_size: 100
trainer:
  max_steps: 2000
  val_check_interval: 1000
validation:
  num_samples: 0
checkpointing:
  keep_every_n_steps: 500
