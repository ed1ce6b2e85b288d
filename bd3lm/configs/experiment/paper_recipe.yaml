# @package _global_
# What the paper's four training experiments share.
defaults:
  - override /model: small
  - override /optim: adamw

optim:
  lr: 3e-4
lr_scheduler:
  warmup_steps: 2500
  decay_fraction: 0.0
loader:
  batch_size: 16
  global_batch_size: 512
trainer:
  devices: auto
  val_check_interval: 10000
  log_every_n_steps: 100
validation:
  num_draws: 1
checkpointing:
  every_n_steps: 1000
