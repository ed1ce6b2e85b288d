# @package _global_
defaults:
  - override /sampling: ordered

sampling:
  order: top_probability
algo:
  name: reweighted
block_size: ${model.length}
trainer:
  max_steps: 293000  # 600 epochs.
