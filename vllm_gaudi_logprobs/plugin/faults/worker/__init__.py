"""Faults in the runner of each worker."""
