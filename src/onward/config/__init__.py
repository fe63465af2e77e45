"""Config files, overrides, settings and the registry."""
