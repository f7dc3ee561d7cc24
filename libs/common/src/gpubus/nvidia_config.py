"""The configuration file of NVIDIA's device plugin, as far as it says how cards are shared."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpubus.base.errors import UserError, suggest
from gpubus.base.validation import check_spelling, convert
from gpubus.base.yaml_files import MAX_SINGLE_DOCUMENT_BYTES, read_documents
from gpubus.protocol.inventory import NvidiaPlugin

CONFIG_LABEL = "nvidia.com/device-plugin.config"
MIG_STRATEGY_LABEL = "nvidia.com/mig.strategy"
MAX_REPLICAS = 200

_NAME = r"\A(nvidia\.com/)?(gpu|mig-[a-z0-9.-]+)\Z"


class _Resource(Struct):
    """That plugin ignores `rename` and `devices`, with a warning."""

    name: Annotated[str, Meta(pattern=_NAME)]
    replicas: Annotated[int, Meta(ge=2, le=MAX_REPLICAS)]


class _Replicated(Struct, rename="camel", forbid_unknown_fields=True):
    resources: Annotated[list[_Resource], Meta(min_length=1)]
    rename_by_default: bool = False
    fail_requests_greater_than_one: bool | None = None


class _Sharing(Struct, rename="camel", forbid_unknown_fields=True):
    time_slicing: _Replicated | None = None
    mps: _Replicated | None = None


class _Flags(Struct, rename="camel"):
    mig_strategy: Literal["none", "single", "mixed"] | None = None


class NvidiaConfig(Struct, forbid_unknown_fields=True):
    """One configuration. Its other settings are not about sharing, and are skipped."""

    version: Literal["v1", ""] = "v1"
    flags: _Flags | None = None
    sharing: _Sharing | None = None
    resources: object = None
    imex: object = None

    def on_node(self, labels: Mapping[str, str]) -> NvidiaPlugin:
        """The label shows the MIG strategy in force, which a variable can set over the file's."""
        strategy = labels.get(MIG_STRATEGY_LABEL) or (self.flags and self.flags.mig_strategy)
        sharing = self.sharing or _Sharing()
        chosen = sharing.mps or sharing.time_slicing
        if chosen is None:
            return NvidiaPlugin(mig_single=strategy == "single")
        mps, one_each = sharing.mps is not None, chosen.fail_requests_greater_than_one
        return NvidiaPlugin(
            mig_single=strategy == "single",
            replicas={r.name.removeprefix("nvidia.com/"): r.replicas for r in chosen.resources},
            mps=mps,
            renamed=chosen.rename_by_default,
            one_replica_each=mps if one_each is None else one_each,
        )


def read_config(path: Path) -> NvidiaConfig:
    documents = list(read_documents(path, MAX_SINGLE_DOCUMENT_BYTES)) or [{}]
    if len(documents) > 1:
        raise UserError(f"{path}: expected one document, found {len(documents)}")
    if isinstance(documents[0], dict) and documents[0].get("kind") == "ConfigMap":
        raise UserError(f"{path} is a ConfigMap; give a folder with a file for each of its keys")
    check_spelling(documents[0], NvidiaConfig, str(path))
    return convert(documents[0], NvidiaConfig, str(path))


def choose_config(path: Path, labels: Mapping[str, str], default: str | None) -> Path | None:
    """In a folder, such as a mounted ConfigMap, the node's label names the file."""
    if not path.is_dir():
        return path
    names = sorted(f.name for f in path.iterdir() if f.is_file() and not f.name.startswith("."))
    if name := labels.get(CONFIG_LABEL) or default:
        if name not in names:
            raise UserError(f"{path} has no configuration named {name}{suggest(name, names)}")
        return path / name
    return path / "default" if "default" in names else None
