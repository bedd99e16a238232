"""How the plugin attaches to upstream: patches, their order, and the check that they fit."""
