"""Decides which nodes are fused into each kernel."""
