"""The names by which a setting can be given: trunkline's own, and other engines'."""
