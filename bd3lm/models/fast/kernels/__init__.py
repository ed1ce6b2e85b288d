"""Triton kernels for the compiled decoding pass. Only `ops` can be imported without Triton."""
