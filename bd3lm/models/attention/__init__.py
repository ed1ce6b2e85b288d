"""Attention back ends, and the processor that gives each the mask that it needs."""
