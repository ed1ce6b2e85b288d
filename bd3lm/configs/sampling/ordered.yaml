defaults:
  - bd3lm
  - _self_

reveal: ordered
order: leftmost  # Or top_probability, margin, entropy, random.
