"""Loads and runs saved programs, with neither PyTorch nor the compiler."""
