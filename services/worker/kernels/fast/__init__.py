"""Fast kernels. They are imported only through the registry, when one is a candidate."""
