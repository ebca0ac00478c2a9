"""The two intermediate representations: the tile IR that kernels are traced to, and the thread IR that they end in.

`tile` has the tile IR's structure. `ops` and `planned_ops` define its operations, and `hardware`, `tiling` and `launch`
the records in which passes leave their decisions.
"""
