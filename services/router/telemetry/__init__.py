"""What the router tells an operator: a log line and a span for each request, recent events, and load over time."""
