# @package _global_
defaults:
  - override /algo: dflash

block_size: 8

model:
  name: drafter
  backbone: drafter
  length: 512
  # The sizes are the target's.
  hidden_size: null
  n_blocks: null
  n_heads: null
  cond_dim: null
  dropout: 0.0
  default_lr: {muon: 2e-3, adamw: 1e-3}
  drafter:
    n_layers: 2
    markov_rank: 0  # 0 is plain DFlash. DSpark has 256.
    target_layers: null  # Five or more, evenly spread.
    vocab_size: auto  # The commonest tokens, which make up 99% of the answers. null drafts all.

loader:
  batch_size: 4
  eval_batch_size: 1
