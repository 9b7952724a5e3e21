"""The mitmproxy addon: the only code that imports mitmproxy or touches proxied sockets."""
