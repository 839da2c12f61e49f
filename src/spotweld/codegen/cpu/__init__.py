"""Vectorised, threaded loops for the host."""
