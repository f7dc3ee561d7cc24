"""Settings are structs. The CLI turns each field into a flag and a GPUBUS_* variable.

A field whose type is itself `Settings` contributes its own fields, so groups can be shared.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gpubus.base.errors import UserError


class Settings(Struct, frozen=True, kw_only=True):
    """Raise `UserError` from `__post_init__` for a rule that spans fields."""


def about(text: str, *, short: str = "", positional: str = "", **constraints: Any) -> Meta:
    """Help for a setting, with msgspec's constraints. `positional` names it as an argument."""
    return Meta(description=text, extra={"short": short, "positional": positional}, **constraints)


Port = Annotated[int, Meta(ge=1, le=65535)]
Output = Annotated[Literal["table", "json"], about("Output format.", short="-o")]
AscendChips = Annotated[Path | None, about("A file of further Ascend chips and templates.")]


class BusSettings(Settings, frozen=True, kw_only=True):
    nats_url: Annotated[str, about("The NATS server, or several separated by commas.")] = (
        "nats://127.0.0.1:4222"
    )
    nats_user: Annotated[str | None, about("The NATS login, such as operator.")] = None
    nats_password_file: Annotated[Path | None, about("A file with that login's password.")] = None
    nats_ca: Annotated[
        Path | None, about("Require TLS, and a NATS certificate from an authority in this file.")
    ] = None
    nats_replicas: Annotated[
        int, about("Copies of each stream: 3 on a cluster of three NATS servers.", ge=1, le=5)
    ] = 1

    def __post_init__(self) -> None:
        if (self.nats_user is None) != (self.nats_password_file is None):
            raise UserError("--nats-user and --nats-password-file go together")
