"""`onward.Trainer`: a ready-made loop on top of `Run`."""
