"""Tasks with checkable answers: prompts, rewards and accuracy. Reinforcement learning trains on them."""
