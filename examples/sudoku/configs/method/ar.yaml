# @package _global_
defaults:
  - override /algo: ar

optim:
  lr: 1.2e-2
