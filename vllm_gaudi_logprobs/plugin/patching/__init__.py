"""The mechanism alone: features, faults, hooks, and the check that upstream still fits them."""
