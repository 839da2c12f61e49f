"""Converts a graph of ATen ops to a Graph, through lowerings or ATen fallbacks."""
