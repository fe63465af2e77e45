"""RITM's flags, config keys and checkpoints."""
