"""`make gpu-check`: checks the GPU paths against the CPU, and times them. docs/gpu.md describes it."""
