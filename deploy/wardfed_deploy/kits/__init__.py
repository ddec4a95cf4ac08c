"""The key authority: from the federation file to a kit for each node, renewed or revoked."""
