"""The `raddle` command."""

from raddle.cli.commands import app

__all__ = ["app"]
