"""`spendbus backup` and `restore`."""

from pathlib import Path

from spendbus.bus import backup as backups
from spendbus.bus import locate
from spendbus.cli.output import say
from spendbus.operate import operator_bus
from spendbus.settings import Site


async def backup(folder: Path, /) -> None:
    """Copy all that the bus holds, saved state included, while runs go on.

    Args:
        folder: A new folder for the backup.
    """
    async with operator_bus() as bus:
        say(f"Backed up {await backups.back_up(bus, folder):,} events to {folder}.")


async def restore(folder: Path, /) -> None:
    """Load a backup into a bus that has never been used.

    Args:
        folder: The backup.
    """
    # An outbox that was left behind must wait, or the bus would no longer be empty.
    async with await locate.connect(Site.from_environment(), "operator") as bus:
        say(f"Restored {await backups.restore(bus, folder):,} events. Restart any web service that is running.")
