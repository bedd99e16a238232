"""What travels between processes: requests' parameters, results, and an engine's status."""
