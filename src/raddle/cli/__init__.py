"""The `raddle` command.

commands    its subcommands
subject     the op or kernel that `explain` and `tune` work on, from their words; `loading` runs a user's file for it
demo        `raddle demo`
bench       the cases of `raddle bench`, which `measuring` times
"""

from raddle.cli.commands import app

__all__ = ["app"]
