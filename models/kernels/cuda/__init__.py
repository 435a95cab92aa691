"""CUDA's kernels, in Triton."""
