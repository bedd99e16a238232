"""Faults that the API server meets."""
