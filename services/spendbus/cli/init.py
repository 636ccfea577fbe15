"""`spendbus init`."""

from pathlib import Path

import nkeys

from spendbus.bus import deployment
from spendbus.cli.output import say
from spendbus.errors import SettingsError


def init(folder: Path, /, *, host: list[str] | None = None, release: str = "spendbus") -> None:
    """Write the keys, certificates and configuration for Helm, Compose or an existing NATS. Keys that exist are kept.

    Args:
        folder: Where to write them. Only you can read the files.
        host: A further name or IP address by which clients reach NATS. Repeatable.
        release: The name of the Helm release. Default: spendbus.
    """
    try:
        names = deployment.write(folder, host or [], release)
    except SettingsError:
        raise
    except OSError as error:
        raise SettingsError(f"cannot write to {folder} ({error}); choose another folder") from error
    except (ValueError, nkeys.NkeysError) as error:
        raise SettingsError(f"a key or certificate in {folder} is damaged ({error}); restore or remove it") from error
    say(f"Wrote {folder}. The server's certificate is for {', '.join(names)}.")
    say("Use values.yaml with Helm, compose.env with Compose, or accounts.conf with an existing NATS.")
