"""What `patch` knows of each library: the lines that it fuses, and the functions that those lines call."""
