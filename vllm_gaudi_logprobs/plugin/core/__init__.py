"""Scoring itself: in the workers, in the engine core, and at the front end's door."""
