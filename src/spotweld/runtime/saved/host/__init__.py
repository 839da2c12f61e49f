"""The native services that saved programs run on: memory, threads and file leases, on libc alone.

`library.py` loads them. The other modules generate their code, and are imported only to save a
program, or to load a file that does not hold the current revision.
"""
