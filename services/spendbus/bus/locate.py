"""Connecting to whichever bus the settings name."""

import asyncio

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from spendbus.bus import embedded
from spendbus.bus.accounts import Role, creds_path
from spendbus.bus.connection import Address, Bus
from spendbus.errors import BusError
from spendbus.settings import Site


async def connect(site: Site, role: Role) -> Bus:
    """In a cluster the role is whatever SPENDBUS_NATS_CREDS grants."""
    if site.nats_url:
        return await Bus.connect(Address(site.nats_url, site.nats_creds, site.nats_ca))
    creds = creds_path(embedded.Folder(site.home).path, role)
    # The embedded bus may be on its way out, idle or replaced, just as we find it.
    retry = retry_if_exception_type(_Leaving)
    async for attempt in AsyncRetrying(retry=retry, stop=stop_after_delay(5), wait=wait_fixed(0.1), reraise=True):
        with attempt:
            endpoint = await asyncio.to_thread(embedded.ensure, site.home)
            try:
                return await Bus.connect(Address(endpoint.url, creds))
            except BusError as error:
                raise _Leaving(f"the embedded bus at {endpoint.url} does not answer; try `spendbus stop`") from error
    raise AssertionError


class _Leaving(BusError):
    pass
