"""Faults in the forward of some models."""
