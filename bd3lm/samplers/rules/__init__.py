"""Reveal rules: which masks of a block each pass fills in."""
