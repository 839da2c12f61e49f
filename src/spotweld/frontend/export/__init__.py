"""`spotweld.save`: from an exported program to a file."""
