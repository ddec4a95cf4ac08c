"""The default runtime: one gRPC stream, with mutual TLS, from each child to its parent."""
