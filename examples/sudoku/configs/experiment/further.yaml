# @package _global_
# Trains a model of the study on, by one of the `refinement`s, for half as many FLOPs again.
defaults:
  - puzzles
  - _self_
  - /refinement: plain

checkpoint: outputs/models/mdlm-${seed}
data:
  train: ${folder}/train.jsonl
loader:
  batch_size: 32
optim:
  lr: 1e-3
training:
  flops_budget: 3e12
trainer:
  val_check_interval: 10000
  limit_val_batches: 1
checkpointing:
  every_n_steps: 500
validation:
  num_samples: 0
