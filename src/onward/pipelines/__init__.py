"""What `onward pipeline` runs in the worker: building by name, and the pipelines that ship."""
