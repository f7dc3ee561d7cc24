"""What the allocator hears and says on NATS."""
