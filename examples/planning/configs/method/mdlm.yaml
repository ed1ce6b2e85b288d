# @package _global_
defaults:
  - override /algo: mdlm

optim:
  lr: 6e-3
