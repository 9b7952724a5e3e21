"""Scripts for a stock mitmdump or mitmweb. In a clone, `addons/` leads here."""
