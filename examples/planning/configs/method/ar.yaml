# @package _global_
defaults:
  - override /algo: ar

optim:
  lr: 3e-3
