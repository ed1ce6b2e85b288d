"""Training a DFlash drafter: its data, the target's states on disk, and its validation."""
