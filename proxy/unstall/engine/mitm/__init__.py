"""Everything that subclasses, patches or imports mitmproxy."""
