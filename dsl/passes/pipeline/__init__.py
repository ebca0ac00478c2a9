"""Decides what overlaps in time: rings of slots, fused subtiles, the order of work items, and the roles of warps."""
