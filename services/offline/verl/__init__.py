"""A rollout backend for verl, on `Engine`. verl imports `plugin` through this package's entry point."""
