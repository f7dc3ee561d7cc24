"""Every subject and message on the bus."""
