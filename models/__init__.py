"""Architectures, sharded layers, weight loading, attention and its kernels."""
