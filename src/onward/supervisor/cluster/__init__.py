"""Runs on several machines: machine 0 is the `Coordinator`, and each other a `Member`."""
