# @package _global_
# The paper's first stage: each row is one block.
defaults:
  - paper_recipe
  - _self_
  - override /algo: mdlm
  - override /noise: loglinear
  - override /data: lm1b

model:
  length: 128
trainer:
  max_steps: 850000
