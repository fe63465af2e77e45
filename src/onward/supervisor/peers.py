"""What a worker group needs to know of the other machines, while it watches its own workers."""

# How long to look for the rank that failed first, when one has only lost its connection.
SECONDHAND_WAIT = 2.0


class Peers:
    """The other machines of an attempt. Here there are none."""

    def tick(self) -> bool:
        """Exchange news. Returns whether something elsewhere has ended the attempt."""
        return False

    @property
    def are_overdue(self) -> bool:
        """Ranks wait for each other, so it is a hang only if no machine has seen life."""
        return True

    def examine(self) -> None:
        """Have them take their stacks, before the end of our workers stirs theirs."""
