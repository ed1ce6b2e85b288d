# @package _global_
# The held-out puzzles and how they are answered, for training and for `mode=eval`.
defaults:
  - override /data: files
  - override /sampling: ordered

folder: puzzles
split: test  # The rates are chosen on `valid`.

imports: [sudoku.py]
data:
  valid: ${folder}/${split}.jsonl
  prompt_field: puzzle
  response_field: solution
loader:
  eval_batch_size: 100
eval:
  reward: solved
sampling:
  order: margin
