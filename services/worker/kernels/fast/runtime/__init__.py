"""What the kernels need to compile, launch and synchronise."""
