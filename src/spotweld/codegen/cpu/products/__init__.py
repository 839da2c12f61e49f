"""Regions that contain matmuls: blocks of ordinary loops around a few native routines."""
