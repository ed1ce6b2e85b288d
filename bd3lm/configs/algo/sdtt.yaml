name: sdtt
teacher_steps: auto  # Ancestral steps in a block, before the first round. auto is the block size.
student_steps: 2  # After the last round. Each round halves them.
round_length: 250  # Optimiser steps.
