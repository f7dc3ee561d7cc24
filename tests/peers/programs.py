"""Other projects' programs. Variables say where they are; docs/integrations.md lists them."""

import os
from pathlib import Path

import pytest
import yaml

from tests.rig import wait_until


def needs(*variables):
    """A mark that skips before any server is started."""
    missing = [name for name in variables if not os.environ.get(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def path(variable):
    return Path(os.environ[variable])


def install_definitions(cluster, folder, adapt=lambda _: None):
    """Creates the CustomResourceDefinitions in a folder, and waits until they are served."""
    for file in sorted(folder.glob("*.yaml")):
        adapt(definition := yaml.load(file.read_text(), yaml.CSafeLoader))
        cluster.create(definition)

    def served():
        for one in cluster.list("CustomResourceDefinition"):
            conditions = {c["type"]: c["status"] for c in one["status"].get("conditions") or ()}
            assert conditions.get("Established") == "True"
        return True

    wait_until(served)
