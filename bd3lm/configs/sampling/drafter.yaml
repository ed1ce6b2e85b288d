defaults:
  - bd3lm
  - _self_

reveal: drafter
draft_length: auto  # All drafts of a block.
confidence_threshold: 0.0  # For DSpark's confidence head. 0 is off.
