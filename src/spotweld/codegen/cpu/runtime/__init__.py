"""The native thread runtime: launch tables, workers and the pool of a saved program."""
