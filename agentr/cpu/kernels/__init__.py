"""The CPU's own kernels. numba compiles them at first use, and keeps them on disk.

PyTorch has no attention that reads keys where a prefix tree leaves them, and copying them together takes longer than
attending to them.
"""
