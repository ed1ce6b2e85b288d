# @package _global_
# What the compare_* experiments share. Sweep over them with experiment='glob(compare_*)'.
defaults:
  - override /noise: count  # So that every model trains on its own bound.

then: [eval, sample]
data:
  packing: wrap
trainer:
  max_steps: 500
  val_check_interval: 250
eval:
  judge: openai-community/gpt2
sampling:
  num_samples: 48
