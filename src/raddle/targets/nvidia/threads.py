"""TEMPORARY: import these from where they are defined, and delete this file."""

from raddle.ir.roles import WARP_GROUP as WARP_GROUP  # TEMPORARY: use raddle.ir.roles
from raddle.machines.hopper import WARP_LANES as WARP_LANES  # TEMPORARY: use raddle.machines.hopper
