"""A real kube-apiserver on loopback, and a stand-in for the kubelet that runs pods as local processes."""

import base64
import json
import re
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from spendbus.bus import certificates
from tests.support.tools import tool
from tests.support.waiting import until

CHECKOUT = Path(__file__).parents[2]
CHART = CHECKOUT / "infra/chart"


def run(name, *arguments, status=0, **how):
    program = tool(name, "docs/deploy.md says how to install it")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, **how)
    assert status is None or done.returncode == status, done.stderr + done.stdout
    return done


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def process(command, log, **how):
    with log.open("a") as output:
        started = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **how)
    try:
        yield started
    finally:
        started.kill()
        started.wait()


class Kubernetes:
    def __init__(self, config):
        self._flags = ["--kubeconfig", config]

    def kubectl(self, *arguments, **how):
        return run("kubectl", *self._flags, *arguments, **how)

    def helm(self, *arguments):
        return run("helm", *self._flags, *arguments)

    def objects(self, namespace):
        """By kind, then by name."""
        kinds = "deployments,statefulsets,jobs,secrets,configmaps,services,networkpolicies,poddisruptionbudgets"
        found = {}
        for each in json.loads(self.kubectl("get", kinds, "-n", namespace, "-o", "json").stdout)["items"]:
            found.setdefault(each["kind"], {})[each["metadata"]["name"]] = each
        return found


@contextmanager
def api_server(folder):
    etcd, apiserver = (tool(name, "docs/deploy.md says how to install it") for name in ("etcd", "kube-apiserver"))
    client_port, peer_port, port = free_ports(3)
    store, token = f"http://127.0.0.1:{client_port}", secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "signing.key").write_bytes(key := certificates.new_key())
    (folder / "signing.crt").write_bytes(certificates.authority(key))
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(config))
    etcd_flags = [
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
    ]
    flags = [
        f"--etcd-servers={store}",
        f"--cert-dir={folder}",
        f"--secure-port={port}",
        f"--token-auth-file={folder}/tokens",
        f"--service-account-key-file={folder}/signing.crt",
        f"--service-account-signing-key-file={folder}/signing.key",
        "--service-account-issuer=https://127.0.0.1",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--disable-admission-plugins=ServiceAccount",  # No controller runs to make the default account.
    ]
    log = folder / "apiserver.log"
    with process([etcd, *etcd_flags], folder / "etcd.log"), process([apiserver, *flags], log) as started:
        kubernetes = Kubernetes(folder / "config")
        until(lambda: started.poll() or not kubernetes.kubectl("get", "--raw=/readyz", status=None).returncode, 90)
        assert started.poll() is None, log.read_text()
        yield kubernetes


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def localised(workload, objects, root, addresses, name=""):
    """A pod's arguments and environment, with its volumes under `root` and each of `addresses` replaced."""
    [container] = pod_of(workload)["containers"]
    mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
    changes = {path: f"{root}/{volume}" for volume, path in mounts.items()}
    changes |= addresses | {"$(POD_NAME)": name}

    def local(text):
        return re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], text)

    def secret(name):
        return {key: base64.b64decode(value).decode() for key, value in objects["Secret"][name]["data"].items()}

    for volume in mounts:
        (root / volume).mkdir(parents=True, exist_ok=True)
    for volume in pod_of(workload)["volumes"]:
        files = secret(volume["secret"]["secretName"]) if "secret" in volume else {}
        if "configMap" in volume:
            data = objects["ConfigMap"][volume["configMap"]["name"]]["data"]
            files = {file: local(text) for file, text in data.items()}
        for file, text in files.items():
            (root / volume["name"] / file).write_text(text)
    environment = {each["name"]: local(each["value"]) for each in container["env"] if "value" in each}
    for source in container.get("envFrom", []):
        environment |= secret(source["secretRef"]["name"])
    return list(map(local, container["args"])), environment
