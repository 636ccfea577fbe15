"""Hosts on a private network.

The namespaces have no names. Each lasts as long as a process is in it, and every process dies with this one, so
nothing is left behind even after SIGKILL.
"""

import ctypes
import os
import subprocess

_CLONE_NEWNET = 0x40000000
_TIED = ["setpriv", "--pdeathsig", "KILL"]


def _run(*command, text=None):
    subprocess.run(command, input=text, text=True, check=True)


class Network:
    """It moves this process into a namespace of its own, which holds the bridge and has no route out."""

    def __init__(self, hosts):
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            raise SystemExit(f"cannot make a network namespace ({os.strerror(ctypes.get_errno())}); run this as root")
        self.addresses = {host: f"10.77.0.{number}" for number, host in enumerate(hosts, 2)}
        self._holders = {}
        hub = ["link set lo up", "link add name hub type bridge", "addr add 10.77.0.1/24 dev hub", "link set hub up"]
        _run("ip", "-batch", "-", text="\n".join(hub))
        for host, address in self.addresses.items():
            command = [*_TIED, "unshare", "--net", "sh", "-c", "echo; exec cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
            self._holders[host] = holder
            holder.stdout.readline()
            _run("ip", "link", "add", "name", host, "type", "veth", "peer", "name", "eth0", "netns", str(holder.pid))
            _run("ip", "link", "set", "dev", host, "master", "hub", "up")
            inside = ["link set lo up", f"addr add {address}/24 dev eth0", "link set eth0 up"]
            _run(*self.on(host), "ip", "-batch", "-", text="\n".join(inside))

    def on(self, host):
        """What to put before a command."""
        return [*_TIED, "nsenter", "--net", "--target", str(self._holders[host].pid)]

    def cut(self, side, others):
        """Drop every packet between the two groups."""
        peers = ", ".join(self.addresses[host] for host in others)
        rules = f"""table ip chaos {{
            chain arriving {{ type filter hook input priority 0; ip saddr {{ {peers} }} drop; }}
            chain leaving {{ type filter hook output priority 0; ip daddr {{ {peers} }} drop; }}
        }}
        """
        for host in side:
            _run(*self.on(host), "nft", "-f", "-", text=rules)

    def heal(self, side):
        for host in side:
            _run(*self.on(host), "nft", "delete", "table", "ip", "chaos")

    def close(self):
        for holder in self._holders.values():
            holder.kill()
            holder.communicate()
