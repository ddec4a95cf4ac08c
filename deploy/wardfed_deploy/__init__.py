"""The `wardfed` command, the key authority, simulation and containers."""
