"""What a service's process needs: logs, tasks, a clean stop and a leader election."""
