"""What to launch next, for commands that are made of several launches."""
