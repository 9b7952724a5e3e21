"""Every kind of target."""

from collections.abc import Mapping

from unstall.report.notify.targets import command, superset, webhook
from unstall.report.notify.targets.base import Target
from unstall.report.notify.targets.opencode import wake
from unstall.settings.model import Settings

BUILDERS = (webhook.build, command.build, superset.build, wake.build)


def configured(settings: Settings, environ: Mapping[str, str]) -> list[Target]:
    """The targets that are set, each once. Raises SetupError for one that is set up wrongly."""
    return list({target.name: target for build in BUILDERS for target in build(settings, environ)}.values())
