"""The image's health check: exit with 0 if the admin listener that the settings name answers /healthz with 200."""

import http.client
import sys

from unstall.settings.load import load

admin = load().admin
host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(admin.host, admin.host)
connection = http.client.HTTPConnection(host, admin.port, timeout=4)
try:
    connection.request("GET", "/healthz")
    status = connection.getresponse().status
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"{admin} does not answer: {error}")
if status != 200:
    sys.exit(f"{admin} answers /healthz with {status}")
