"""Decides what the supervisor launches for each kind of command. `kinds.py` lists the kinds."""
