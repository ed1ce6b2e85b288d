# @package _global_
algo:
  self_conditioning: true
