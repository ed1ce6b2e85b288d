# @package _global_
defaults:
  - override /algo: sdtt

algo:
  teacher_steps: 16
  student_steps: 4
  round_length: 300
optim:
  lr: 3e-4
