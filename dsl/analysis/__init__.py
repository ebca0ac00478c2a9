"""Questions about the tile IR that several checks and passes ask. Nothing here changes a program."""
