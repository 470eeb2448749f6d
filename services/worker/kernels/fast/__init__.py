"""Fast versions of the ops. Only the table imports them, and only on a GPU."""
