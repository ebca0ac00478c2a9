"""What the methods of tiles append to the IR. These work on values and dimensions, and know no `Tile`."""
