"""Several ranks: their group, and summing their gradients."""
