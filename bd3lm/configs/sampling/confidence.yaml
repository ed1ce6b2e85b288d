defaults:
  - bd3lm
  - _self_

reveal: confidence
confidence_threshold: 0.9
