"""Makes a click command from a function that takes one Settings struct."""

import inspect
import pkgutil
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import click
import msgspec
from msgspec import inspect as types
from msgspec.structs import FieldInfo, fields

from gpubus.base.errors import UserError, suggest
from gpubus.base.settings import Settings, about

_SERVICES = ("node-agent", "health", "allocator", "dashboard")


class _Logging(Settings, frozen=True, kw_only=True):
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], about("The least that is logged.")
    ] = "info"


def build_command(name: str, target: str, summary: str) -> click.Command:
    function = pkgutil.resolve_name(target)
    kind = next(iter(get_type_hints(function).values()))
    is_service = name in _SERVICES

    def invoke(log_level: str = "info", **values: Any) -> int | None:
        """Returns the signal that stopped the command, if one did."""
        try:
            result = function(_settings(kind, values))
            return _run(result, log_level, is_service) if inspect.iscoroutine(result) else None
        except UserError as error:
            raise click.ClickException(str(error)) from error

    flags = (*_flat_fields(kind), *(_flat_fields(_Logging) if is_service else ()))
    return click.Command(
        name,
        callback=invoke,
        params=list(map(_parameter, flags)),
        help=inspect.getdoc(function) or summary,
    )


def _run(command: Coroutine[Any, Any, None], log_level: str, is_service: bool) -> int | None:
    import structlog
    from nats.errors import Error as NatsError

    from gpubus.protocol.messages import BadMessageError
    from gpubus.runtime.process import run

    try:
        return run(command, log_level)
    except UserError:
        raise
    except Exception as error:
        if is_service:
            # One line with the whole traceback, which a log collector keeps together.
            structlog.get_logger().exception("crashed")
        if isinstance(error, NatsError):
            raise UserError(f"NATS failed ({error}); `gpubus doctor` may tell why") from error
        if isinstance(error, BadMessageError):
            raise UserError(f"{error}; are the services of this version?") from error
        if is_service:
            raise UserError(f"crashed on {error!r}") from error
        raise


def _is_group(field: FieldInfo) -> bool:
    return inspect.isclass(field.type) and issubclass(field.type, Settings)


def _flat_fields(kind: type[Settings]) -> Iterator[FieldInfo]:
    for field in fields(kind):
        yield from _flat_fields(field.type) if _is_group(field) else [field]


def _flag(field: FieldInfo) -> str:
    return field.name.replace("_", "-")


def _variable(field: FieldInfo) -> str:
    return f"GPUBUS_{field.name.upper()}"


def _describe(field: FieldInfo) -> tuple[types.Type, str, dict[str, str]]:
    """The field's type without `| None`, its help, and the rest of its `about`."""
    info = types.type_info(field.type)
    assert isinstance(info, types.Metadata), f"{field.name} lacks about(...)"
    inner = info.type.types[0] if isinstance(info.type, types.UnionType) else info.type
    return inner, (info.extra_json_schema or {})["description"], info.extra or {}


def _parameter(field: FieldInfo) -> click.Parameter:
    inner, description, extra = _describe(field)
    several = isinstance(inner, types.VarTupleType)
    if extra["positional"]:
        return click.Argument(
            [field.name],
            metavar=extra["positional"] + ("..." if several else ""),
            type=_click_type(inner),
            nargs=-1 if several else 1,
            required=field.required,
        )
    options: dict[str, Any] = {"envvar": _variable(field), "show_envvar": True, "help": description}
    names = [f"--{_flag(field)}", *filter(None, [extra["short"]])]
    if isinstance(inner, types.BoolType):
        names[0] += f"/--no-{_flag(field)}"
    elif several:
        options |= {"type": str, "metavar": "A,B"}
    else:
        number = isinstance(inner, types.IntType | types.FloatType)
        options |= {"type": _click_type(inner), "metavar": "N" if number else None}
    if field.required:
        options["required"] = True
    elif field.default not in (None, (), msgspec.NODEFAULT):
        default = ",".join(map(str, field.default)) if several else field.default
        options |= {"default": default, "show_default": True}
    return click.Option(names, **options)


def _click_type(inner: types.Type) -> Any:
    """Only for the help and completion, and to check choices: msgspec converts."""
    if isinstance(inner, types.VarTupleType):
        return _click_type(inner.item_type)
    if isinstance(inner, types.LiteralType):
        return _Choice(inner.values)
    return click.Path(readable=False) if isinstance(inner, types.CustomType) else str


class _Choice(click.Choice[Any]):
    def get_invalid_choice_message(self, value: Any, ctx: click.Context | None) -> str:
        message = super().get_invalid_choice_message(value, ctx)
        hint = suggest(str(value), self.choices)
        return message.removesuffix(".") + hint if hint else message


def _settings(kind: type[Settings], values: dict[str, Any]) -> Settings:
    given = {}
    for field in fields(kind):
        if _is_group(field):
            given[field.name] = _settings(field.type, values)
        elif values[field.name] not in (None, ()):
            given[field.name] = _convert(field, values[field.name])
    return kind(**given)


def _convert(field: FieldInfo, value: Any) -> Any:
    inner, _, extra = _describe(field)
    if isinstance(inner, types.VarTupleType) and isinstance(value, str):
        value = [item.strip() for item in value.split(",") if item.strip()]
    try:
        return msgspec.convert(value, field.type, strict=False, dec_hook=lambda _, text: Path(text))
    except msgspec.ValidationError as error:
        hint = extra["positional"] or f"--{_flag(field)} ({_variable(field)})"
        raise click.BadParameter(f"{value!r}: {error}", param_hint=hint) from error
