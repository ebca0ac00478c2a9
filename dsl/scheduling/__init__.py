"""Chooses a schedule: lists candidates, ranks them by a cost model, tries them on the passes, and keeps tuned ones."""
