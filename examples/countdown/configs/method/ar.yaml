# @package _global_
defaults:
  - override /algo: ar

trainer:
  max_steps: 19500  # 40 epochs.
