"""What a supervisor and its workers share: a status page, messages and the store's interface."""
