"""Hydra finds packaged configs only in a package."""
