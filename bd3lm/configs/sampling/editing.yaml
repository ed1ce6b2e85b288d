defaults:
  - bd3lm
  - _self_

reveal: editing
confidence_threshold: 0.95
edit_threshold: 0.9
max_edit_passes: 16  # After a block's last mask is gone.
