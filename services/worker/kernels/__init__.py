"""Ops (reference implementations), their fast kernels, and the table that chooses among them."""
