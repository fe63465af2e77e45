"""The training process: `start`, `Run`, and its connection to the supervisor."""
