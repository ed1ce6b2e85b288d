"""Backbones, attention, the KV cache and the head."""
