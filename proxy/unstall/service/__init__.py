"""Keep `unstall serve` running as a service of the user's own: under systemd, or under launchd on macOS."""
