"""What declares an op, checks its arguments and sends each call on its way."""
