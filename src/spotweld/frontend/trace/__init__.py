"""`spotweld.trace`, and the checks that keep a traced call equivalent to its function."""
