"""Watches the Python state that a trace reads, so that a later call is traced again if any of it has changed."""
