"""The services that a router knows of."""
