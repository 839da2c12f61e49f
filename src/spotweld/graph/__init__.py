"""The tensor graph: its primitives, and how to build, order, print and verify it."""
