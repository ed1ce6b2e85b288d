# @package _global_
# The paper's second stage. Give checkpoint= (a run of lm1b_pretrain) and block_size=.
defaults:
  - paper_recipe
  - _self_
  - override /noise: clipped
  - override /data: lm1b

checkpoint: ""  # Refused until it is given.
algo:
  name: bd3lm
model:
  length: 128
noise:
  low: 0.0
  high: 1.0
  search: true
trainer:
  max_steps: 150000
