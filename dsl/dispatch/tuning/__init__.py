"""Finds a call's fastest schedule by timing it, and saves that for later calls. docs/tuning.md is the manual.

`search` builds the schedules that `scheduling.alternatives` lists. In a `runtime.worker`, `trials` checks and times
each on `copies` of the call's tensors. `scheduling.tuned_schedules` keeps the best in a file.
"""
