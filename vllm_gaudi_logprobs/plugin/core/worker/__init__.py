"""Runs in each worker: the runner subclass that scores the rows of each step."""
