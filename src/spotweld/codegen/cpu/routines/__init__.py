"""Library routines that kernels call: sorting and random number generation."""
