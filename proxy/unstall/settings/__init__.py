"""Settings from flags, `UNSTALL_*` variables and the config file."""
