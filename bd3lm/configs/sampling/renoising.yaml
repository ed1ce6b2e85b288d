defaults:
  - bd3lm
  - _self_

reveal: renoising
max_passes: 48
first_temperature: 0.8
last_temperature: 0.4
entropy_budget: 0.1
stop_entropy: 0.005
stable_passes: 1
