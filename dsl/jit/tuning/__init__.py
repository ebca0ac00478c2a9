"""Private. Finds a call's fastest schedule by timing, and keeps it in a file. docs/tuning.md is the manual.

alternatives -> search (builds them) -> worker (a process) -> trials (checks and times) -> tuned_schedules (the file)
"""
