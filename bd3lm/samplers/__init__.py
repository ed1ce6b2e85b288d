"""Generation, block by block."""
