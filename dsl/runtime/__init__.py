"""Takes a lowered module to a running kernel: compiles its source, caches the binary, and launches it on a GPU.

`timing` measures launches, and `worker` runs those that may crash or hang in another process. No vendor's package is
imported before it is needed, so a machine with a filled cache needs only a driver.
"""
