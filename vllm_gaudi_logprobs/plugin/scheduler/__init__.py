"""Runs in the engine core: gathers each result, reuses rows, and delivers."""
