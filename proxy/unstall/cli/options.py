"""Give a command the flags of the settings table."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from unstall.settings import values
from unstall.settings.load import load
from unstall.settings.model import SPECS, Group, Settings, flag_name
from unstall.settings.show import show

type Command = Callable[..., None]


def with_settings(*wanted: Group | str) -> Callable[[Command], Command]:
    """Add `--config` and the flags of these groups or settings, and pass the result as `settings`."""
    names = [name for name, spec in SPECS.items() if name in wanted or spec.group in wanted]
    config = typer.Option("--config", metavar="FILE", help="The TOML config file.", rich_help_panel=Group.FILES)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            flags = {name: given.pop(name) for name in (*names, "config")}
            command(settings=load(flags), **given)

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != "settings"
        ]
        parameters += [_flag(name) for name in names]
        parameters.append(_parameter("config", Annotated[str | None, config]))
        wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _flag(name: str) -> inspect.Parameter:
    """Values stay text here, so that one parser gives the same message for a flag, a variable and a file."""
    spec, flag = SPECS[name], flag_name(name)
    is_switch = spec.parse is values.switch
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if is_switch else flag,
        metavar=spec.metavar or None,
        help=spec.help + (" Can repeat." if spec.many else ""),
        show_default=show(name, getattr(Settings, name, None)) or False,
        rich_help_panel=spec.group,
    )
    if is_switch:
        return _parameter(name, Annotated[bool | None, option])
    return _parameter(name, Annotated[list[str] | None, option] if spec.many else Annotated[str | None, option])


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
