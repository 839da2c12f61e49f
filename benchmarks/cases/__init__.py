"""The programs that the benchmarks time. Some tests compile them too."""
