"""Loads a fast kernel without its start-up check."""

from trunkline.worker.kernels.registry import kernel_paths, load_kernel


def fast_kernel(op, name):
    return load_kernel(op, kernel_paths(op.name)[name])
