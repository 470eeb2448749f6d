"""Separate draft models. They read the residual of the target, the model that is served, at a few of its layers."""
