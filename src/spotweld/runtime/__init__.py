"""Loads compiled code and launches it. It knows nothing of the compiler."""
