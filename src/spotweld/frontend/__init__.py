"""From PyTorch programs to graphs."""
