"""What runs in the process of a rank. Rank 0 of a replica leads: it schedules, and the others follow its orders."""
