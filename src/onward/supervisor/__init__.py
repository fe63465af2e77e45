"""The process that outlives the workers and restarts them. It never imports torch."""
