"""What every node has, and what is booked on it. No I/O."""
