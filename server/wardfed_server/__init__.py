"""The central server: it runs the rounds and never holds a decryption key."""
