# @package _global_
defaults:
  - override /algo: certainty
  - override /noise: count

algo:
  entropy_weight: 0.5
