"""Splits a training graph in two, and joins the compiled halves as an autograd function."""
