"""Decides what passes through shared memory, in which pattern and at which address, and orders global accesses."""
