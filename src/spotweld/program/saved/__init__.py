"""Writes a whole program as native code, which needs no Python between its kernels."""
