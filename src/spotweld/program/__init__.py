"""Turns kernels and fallback calls into a program: steps, a memory plan, and their writers."""
