"""What the roles share: configuration, sealed sums, the gRPC link and durable state."""

import os

# Flower and gRPC read these when they are imported. A node talks to its parent and nobody else.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
