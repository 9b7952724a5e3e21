"""Every kind of target. A kind's module loads only if it is asked for, which keeps start-up quick."""

from collections.abc import Mapping
from importlib import import_module

from unstall.notify.targets.base import NotifyTarget
from unstall.settings.model import Settings


def configured(settings: Settings, environ: Mapping[str, str]) -> list[NotifyTarget]:
    """The targets that are set, each once. Raises SetupError for one that is set up wrongly."""
    # Each module has `build(settings, environ)`, which returns its targets.
    asked_for = {
        "webhook": settings.notify_url,
        "command": settings.notify_command,
        "terminal": settings.notify_terminal,
        "superset": any(name.startswith("SUPERSET_") for name in environ),
        "opencode.wake": settings.wake_opencode,
    }
    modules = [import_module(f"unstall.notify.targets.{name}") for name, asked in asked_for.items() if asked]
    return list({target.name: target for module in modules for target in module.build(settings, environ)}.values())
