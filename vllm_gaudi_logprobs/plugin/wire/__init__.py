"""What travels between processes: asks, results, and the state of reuse."""
