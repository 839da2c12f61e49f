"""Sizes and index expressions."""
