# @package _global_
# The paper's variable-length sampling. Give checkpoint=.
defaults:
  - override /data: openwebtext

mode: sample
sampling:
  num_samples: 300
  length: 10000
  var_length: true
  p_nucleus: 0.9
  entropy_threshold: 4.0
eval:
  judge: openai-community/gpt2-large
