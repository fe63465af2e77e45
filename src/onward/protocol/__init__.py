"""All that a supervisor and its workers share: a status page in memory, and a few messages."""
