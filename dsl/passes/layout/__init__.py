"""Decides which threads hold which elements, and what follows from that for reductions."""
