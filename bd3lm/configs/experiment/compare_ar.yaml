# @package _global_
defaults:
  - comparison
  - _self_

algo:
  name: ar
