"""Each op has its shapes, a torch reference (also the CPU path), and a trial on random inputs for checking kernels."""
