"""The training loop's side: `Run` and the parts behind it."""
