# @package _global_
defaults:
  - comparison
  - _self_

block_size: 4
