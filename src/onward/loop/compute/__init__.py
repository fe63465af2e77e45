"""From a batch to a result: `run.update`, `run.evaluate` and `run.lanes`."""
