"""What a kernel computes, for no particular target."""
