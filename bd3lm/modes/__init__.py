"""One file a mode: config in, objects wired, files out."""
