# @package _global_
defaults:
  - override /algo: bd3lm
  - override /sampling: ordered

block_size: 3
optim:
  lr: 3e-3
sampling:
  order: top_probability
