"""Spells out formats, edges and matmuls for one schedule, while tiles still belong to no thread."""
