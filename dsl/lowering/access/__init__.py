"""Lowers the loads, stores and merges that threads make themselves, in global and in shared memory."""
