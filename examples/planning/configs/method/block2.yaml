# @package _global_
defaults:
  - override /algo: bd3lm

block_size: 2
optim:
  lr: 6e-3
