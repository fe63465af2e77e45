"""All that a supervisor and its workers share: a board in memory, and a few messages."""
