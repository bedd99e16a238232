"""Runs in the front end: limits, errors, metrics and the array route."""
