"""Being part of a fleet: leases, fingerprints, and what is kept in Redis."""
