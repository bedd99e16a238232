"""vLLM's own JSON routes, with a prompt's scores written straight from their arrays."""
