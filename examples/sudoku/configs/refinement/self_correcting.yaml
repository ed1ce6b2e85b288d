# @package _global_
defaults:
  - override /algo: self_correcting
