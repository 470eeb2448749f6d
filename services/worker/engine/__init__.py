"""The engine, which runs in the rank processes. Rank 0 of a replica schedules, and the other ranks run its calls."""
