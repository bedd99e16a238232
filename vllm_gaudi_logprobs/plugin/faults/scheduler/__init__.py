"""Faults in the engine core."""
