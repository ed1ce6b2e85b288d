"""Which tokens of a block are masked, and the weight of their loss."""
