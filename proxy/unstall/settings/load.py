"""Merge the sources of settings: a flag beats a variable, which beats the config file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from unstall.errors import SetupError
from unstall.settings import config_file, values
from unstall.settings.model import SPECS, Settings, flag_name, variable_name
from unstall.settings.parse import parse_setting


def load(
    flags: Mapping[str, object] | None = None,
    environ: Mapping[str, str] = os.environ,
    *,
    spell: Callable[[str], str] = flag_name,
) -> Settings:
    """Raise SetupError on a wrong setting. `flags` holds unparsed values by name, `config` among them."""
    flags = {name: value for name, value in (flags or {}).items() if value is not None and value != []}
    found: dict[str, Any] = {}
    sources: dict[str, str] = {}

    if file := _find_config(flags.get("config"), environ, spell):
        found = config_file.read(file)
        sources = dict.fromkeys(found, str(file))
    for name, spec in SPECS.items():
        variable = variable_name(name)
        if name in flags:
            found[name], sources[name] = parse_setting(spec, flags[name], spell(name)), spell(name)
        elif given := environ.get(variable, "").strip():
            raw = [part for part in given.split(",") if part.strip()] if spec.many else given
            found[name], sources[name] = parse_setting(spec, raw, variable), variable

    settings = Settings(**found, config_file=file, sources=sources)
    if (settings.ca_cert is None) != (settings.ca_key is None):
        raise SetupError(f"{spell('ca_cert')} and {spell('ca_key')} go together: give both, or neither")
    return settings


def _find_config(flag: object, environ: Mapping[str, str], spell: Callable[[str], str]) -> Path | None:
    given, origin = (flag, spell("config")) if flag else (environ.get("UNSTALL_CONFIG"), "UNSTALL_CONFIG")
    if given:
        try:
            return values.existing_file(str(given))
        except ValueError as error:
            raise SetupError(f"{origin}: {given!r} is wrong; {error}") from None

    import platformdirs

    default = platformdirs.user_config_path("unstall") / "config.toml"
    return default if os.path.isfile(default) else None
