# @package _global_
# Accuracy against speed for each model of `experiment=further`, with the hardest tenth of the puzzles apart.
defaults:
  - puzzles
  - _self_
  - override /sampling: editing

mode: tradeoff
checkpoint: outputs/further/*
data:
  valid:
    hardest: ${folder}/${split}-hardest.jsonl
    others: ${folder}/${split}-others.jsonl
tradeoff:
  samplers: [confidence, editing]
  levels: [0.9, 0.97, 0.99, 0.995, 0.999, 0.9999]
sampling:  # Each pass overwrites all earlier tokens, and none is spent on edits alone.
  edit_threshold: 0.0
  max_edit_passes: 0
