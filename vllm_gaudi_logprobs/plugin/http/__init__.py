"""What the plugin adds to vLLM's HTTP server: limits, errors with a cause, and metrics."""
