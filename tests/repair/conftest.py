from tests.agent.conftest import listener, machine, node

__all__ = ["listener", "machine", "node"]
