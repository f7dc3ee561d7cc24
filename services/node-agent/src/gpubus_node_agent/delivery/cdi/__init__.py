"""What the container runtime adds to a container, as a CDI spec."""
