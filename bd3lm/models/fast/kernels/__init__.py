"""The kernels of `model.attn_backend=triton`. Only `ops` can be imported without Triton."""
