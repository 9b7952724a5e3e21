"""pi, by the source of 0.73.1. Its gateways are in models.json, and only an extension overrides them."""

import json

from unstall.agents import reading
from unstall.agents.base import Agent, Configured, Invocation, OwnSettings, Rerouted, Rewrites

_SUBCOMMANDS = ("config", "install", "list", "remove", "uninstall", "update")


class Pi(Agent):
    name = "pi"
    program = "pi"
    package = "@mariozechner/pi-coding-agent"

    def read(self, start: Invocation) -> OwnSettings:
        own = OwnSettings()
        if start.arguments and start.arguments[0] in _SUBCOMMANDS:
            return own
        file = start.path_in("PI_CODING_AGENT_DIR", start.home / ".pi/agent") / "models.json"
        config = reading.table_of(file, reading.jsonc, own.problems)
        for name in reading.section(config, "providers"):
            urls = dict(reading.strings_named(("baseUrl",), reading.section(config, "providers", name), (name,)))
            # An extension can only give all of a provider's models one URL.
            uniform = (name, "baseUrl") in urls and len(set(urls.values())) == 1
            own.urls |= {key: Configured(url, str(file), fixed=not uniform) for key, url in urls.items()}
        return own

    def reroute(self, start: Invocation, rewrites: Rewrites) -> Rerouted:
        providers = {key[0]: {"baseUrl": url} for key, url in rewrites.urls.items()}
        calls = [f"pi.registerProvider({json.dumps(name)}, {json.dumps(new)});" for name, new in providers.items()]
        file = rewrites.scratch / "unstall.js"
        file.write_text(f"export default function (pi) {{ {' '.join(calls)} }}\n")
        return Rerouted(["--extension", str(file), *start.arguments])
