"""A node's state folder, and records in it that survive a crash."""
