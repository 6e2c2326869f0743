"""Building ahead of use: which variants, how many at a time, and `prewarm` itself."""
