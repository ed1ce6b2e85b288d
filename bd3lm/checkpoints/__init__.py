"""Our formats, and readers of the published ones."""
