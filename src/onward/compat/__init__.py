"""What only the users of five older tools need. Onward works with this folder deleted."""
