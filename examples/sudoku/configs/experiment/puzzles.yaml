# @package _global_
# The held-out puzzles and their reward, for training and for `mode=eval`.
defaults:
  - override /data: files

folder: puzzles
split: test  # The rates are chosen on `valid`.

imports: [sudoku.py]
data:
  valid: ${folder}/${split}.jsonl
  prompt_field: puzzle
  response_field: solution
eval:
  reward: solved
