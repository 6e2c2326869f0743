"""The kinds of state that a cache's layers hold, while recorded steps update it in place."""
