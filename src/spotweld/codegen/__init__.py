"""LLVM emission shared by all targets; the subpackages add schedules."""
