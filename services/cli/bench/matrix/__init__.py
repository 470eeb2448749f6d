"""`trunkline bench matrix`: each family, format and cache type against its floor, without a server."""
