"""What an operator finds out about a node or a study: `check`, `status` and `audit`."""
