defaults:
  - bd3lm
  - _self_

reveal: entropy_bounded
entropy_budget: 0.5  # Nats.
