"""The core of a training process: its position, its loaders, and its snapshots."""
