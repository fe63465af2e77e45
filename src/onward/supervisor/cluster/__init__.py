"""Several machines: one leads and holds the run's folder, and the others take part."""
