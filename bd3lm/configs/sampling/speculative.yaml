defaults:
  - bd3lm
  - _self_

reveal: speculative
draft_length: auto
