# @package _global_
# 9 by 9 with the paper's 6M model, batch and optimiser, for a GPU. It has never been run to its end.
#   python sudoku.py --size 9 --folder puzzles9 --originals 20000 --examples 1000000
#   bd3lm --config-dir configs -m experiment=sudoku9 method=mdlm,ar hydra.sweep.dir=outputs/nine
#   bd3lm --config-dir configs -m experiment=puzzles folder=puzzles9 mode=eval checkpoint=outputs/nine/0 \
#       sampling=ordered sampling.order=random,top_probability,margin
defaults:
  - sudoku
  - _self_
  - override /optim: adamw

folder: puzzles9

model:
  length: 164
  hidden_size: 384
  n_blocks: 3
  n_heads: 12
  dropout: 0.1
loader:
  batch_size: 128
optim:
  lr: 1e-3
trainer:
  max_steps: 234000
  val_check_interval: 5000
checkpointing:
  every_n_steps: 5000
  keep_every_n_steps: 50000
