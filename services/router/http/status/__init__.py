"""The status page: its static files, which need no build step, and the data that it polls."""
