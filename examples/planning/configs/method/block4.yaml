# @package _global_
defaults:
  - override /algo: bd3lm
  - override /sampling: ordered

block_size: 4
model:
  length: 20  # Whole blocks.
optim:
  lr: 1.5e-3
sampling:
  order: top_probability
