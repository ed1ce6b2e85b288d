# @package _global_
defaults:
  - override /algo: ar

optim:
  lr: 6e-3
