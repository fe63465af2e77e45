"""The ready-made loop: `Trainer` and `Actor`, a thin layer over `Run`."""
