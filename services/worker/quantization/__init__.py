"""Weight formats: one class for each, chosen for each module."""
