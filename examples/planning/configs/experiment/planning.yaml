# @package _global_
defaults:
  - _self_
  - /method: mdlm
  - override /data: files

edges: 4  # The length of the path.
split: test  # The rates are chosen on `valid`.

imports: [planning.py]
data:
  train: graphs/train-${edges}.jsonl
  valid: graphs/${split}-${edges}.jsonl
  prompt_field: graph
  response_field: path
  vocab_size: 512  # Enough for a token for each edge.
model:
  length: 18  # The prompt, the longest path and EOS.
  hidden_size: 64
  n_blocks: 3
loader:
  batch_size: 64
  eval_batch_size: 500
training:
  flops_budget: 2e12
trainer:
  val_check_interval: 500
validation:
  num_samples: 0
eval:
  reward: [whole_path, right_arm]
  reward_weights: [1, 0]
sampling:
  batch_size: 250
