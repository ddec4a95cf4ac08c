"""The local server: it adds its children's sealed sums and relays the result."""
