# @package _global_
defaults:
  - override /algo: mdlm
  - override /sampling: ordered

sampling:
  order: margin
optim:
  lr: 3e-3
