# Lightning's arguments; add others as +trainer.max_time=... Intervals count optimiser steps.
accelerator: auto
devices: 1
num_nodes: 1
precision: auto  # bf16-mixed on a GPU that has it, otherwise 32.
max_steps: 1000
val_check_interval: 250
limit_val_batches: null
log_every_n_steps: 10
gradient_clip_val: 1.0
enable_progress_bar: true
