"""Schedules kernels for NVIDIA GPUs, and compiles them to PTX."""
