"""Kernels in CUDA C++ for Hopper GPUs, which need instructions or schedules that Triton does not give."""
