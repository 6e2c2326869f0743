"""`autotune`, with its stored results and its trials that leave no trace."""
