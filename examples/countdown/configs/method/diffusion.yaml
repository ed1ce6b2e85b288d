# @package _global_
algo:
  name: reweighted
block_size: ${model.length}
trainer:
  max_steps: 293000  # 600 epochs.
