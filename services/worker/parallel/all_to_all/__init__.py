"""All-to-all for expert parallelism: tokens are dispatched to their experts' ranks, and the results are combined."""
