"""A request from its arrival to its end: limits, preprocessing, admission and aborts."""
