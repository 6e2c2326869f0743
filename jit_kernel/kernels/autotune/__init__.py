"""What `autotune` is made of: its stored results, and trials that leave no trace."""
