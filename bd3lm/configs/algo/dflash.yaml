name: dflash
anchors: 64  # Blocks for each row of a step.
gamma: 4.0
ce_weight: 0.5
kl_weight: 0.5
l1_weight: 0.0
