"""From the settings and a request to its plan. Nothing here changes once it is made."""
