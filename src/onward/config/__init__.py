"""Reads config files, overrides and settings, and builds objects by name. Start at `layers`."""
