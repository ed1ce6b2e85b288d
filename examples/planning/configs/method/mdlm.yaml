# @package _global_
defaults:
  - override /algo: mdlm
  - override /sampling: ordered

optim:
  lr: 3e-3
sampling:
  order: top_probability
