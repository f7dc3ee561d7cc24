"""The sockets and files of kubelet and the container runtime."""
