"""`gpubus completion`."""

from typing import Annotated, Literal

import click
from click.shell_completion import get_completion_class

from gpubus.base.settings import Settings, about


class CompletionSettings(Settings, frozen=True, kw_only=True):
    shell: Annotated[Literal["bash", "zsh", "fish"], about("The shell.", positional="SHELL")]


def completion(options: CompletionSettings) -> None:
    """Print the script that completes gpubus's commands and flags in bash, zsh or fish.

    \b
    In ~/.bashrc:  eval "$(gpubus completion bash)"
    In ~/.zshrc:   eval "$(gpubus completion zsh)"
    For fish:      gpubus completion fish | source
    """
    script = get_completion_class(options.shell)
    assert script is not None
    root = click.get_current_context().find_root().command
    click.echo(script(root, {}, "gpubus", "_GPUBUS_COMPLETE").source())
