"""What is refused, and what is filled in, before a pod is stored. No I/O."""
