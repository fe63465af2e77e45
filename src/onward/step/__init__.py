"""What happens inside a step: the update, its lanes and pieces, and the guards around it."""
