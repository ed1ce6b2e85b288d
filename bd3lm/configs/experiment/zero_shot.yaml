# @package _global_
# Sweep it: -m experiment=zero_shot checkpoint=... data=ptb,wikitext103,lm1b_gpt2,lambada,ag_news,pubmed,arxiv
defaults:
  - override /data: ptb

mode: eval
