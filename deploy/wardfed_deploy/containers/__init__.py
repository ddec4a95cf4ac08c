"""Nodes in Docker: their confined services, `wardfed launch`, and the rule for restarts."""
