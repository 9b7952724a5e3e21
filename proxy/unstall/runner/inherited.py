"""The name under which `serve` imports `environment.inherited`."""

from unstall.runner.environment.inherited import undo

__all__ = ["undo"]
