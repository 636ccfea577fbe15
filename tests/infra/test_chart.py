import asyncio
import base64
import json
import re
import sys
from contextlib import ExitStack

import httpx
import pytest

import spendbus
from spendbus.bus import server
from tests.infra.kubernetes import CHART, free_ports, localised, pod_of, process, run
from tests.support import commands
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(300)
IMAGE = "--set=image.repository=registry.example/spendbus"
RUNNER = "--set=runner.enabled=true,runner.providerSecret=provider"


@pytest.fixture(scope="module")
def values(generated):
    return ["-f", generated / "values.yaml", IMAGE]


@pytest.fixture(scope="module")
def objects(kubernetes, values):
    kubernetes.helm("install", "spendbus", CHART, "-n", "full", "--create-namespace", *values, RUNNER)
    kubernetes.kubectl("create", "secret", "generic", "provider", "-n", "full", "--from-literal=A=b")
    return kubernetes.objects("full")


def workloads(objects):
    found = [each for kind in ("StatefulSet", "Deployment", "Job") for each in objects.get(kind, {}).values()]
    return {pod_of(each)["containers"][0]["name"]: each for each in found}


def status_of(url, **how):
    try:
        return httpx.get(url, **how).status_code
    except httpx.TransportError:
        return None


def test_it_lints_and_has_the_packages_version(values):
    assert "fail" not in run("helm", "lint", "--strict", CHART, *values, RUNNER).stderr
    assert f'appVersion: "{spendbus.version.__version__}"' in (CHART / "Chart.yaml").read_text()


@pytest.mark.parametrize(
    "name", ["keys.service", "keys.operator", "tls.ca", "tls.key", "web.viewToken", "nats.config", "image.repository"]
)
def test_a_missing_value_is_named(values, name):
    assert (
        f"{name} is missing" in run("helm", "template", "spendbus", CHART, *values, f"--set={name}=", status=1).stderr
    )


def test_a_certificate_for_another_release_is_refused(values):
    assert "--release other" in run("helm", "template", "other", CHART, *values, status=1).stderr


def test_every_pod_meets_the_restricted_standard(kubernetes, objects):
    kubernetes.kubectl("label", "namespace", "full", "pod-security.kubernetes.io/enforce=restricted")
    for name, workload in workloads(objects).items():
        spec = pod_of(workload) | {"volumes": [*pod_of(workload)["volumes"], {"name": "data", "emptyDir": {}}]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        kubernetes.kubectl("create", "-n", "full", "--dry-run=server", "-f", "-", input=json.dumps(pod))
        [container] = spec["containers"]
        assert re.search(r":\d+\.\d+\.\d+", container["image"])
        assert container["resources"]["limits"].keys() == {"cpu", "memory"}


def test_each_pod_has_only_its_own_key(objects, generated):
    keys = {path.name: path.read_bytes() for path in [*generated.glob("*.nk"), *generated.glob("*.key")]}
    held = {}
    for name, workload in workloads(objects).items():
        named = [each["secret"]["secretName"] for each in pod_of(workload)["volumes"] if "secret" in each]
        named += [each["secretRef"]["name"] for each in pod_of(workload)["containers"][0].get("envFrom", [])]
        seen = {base64.b64decode(value) for each in named for value in objects["Secret"][each]["data"].values()}
        held[name] = [file for file, key in keys.items() if key in seen]
    services = {name: ["service.nk"] for name in ("ledger", "policy", "web")}
    assert held == {"nats": ["server.key"], "provision": ["operator.nk"], "runner": ["runner.nk"], **services}


def test_a_budget_stop_is_not_retried(objects):
    [rule] = workloads(objects)["runner"]["spec"]["podFailurePolicy"]["rules"]
    assert rule["action"] == "FailJob"
    assert {1, 3} <= set(rule["onExitCodes"]["values"])


def test_an_existing_nats_and_an_upgrade(kubernetes, values):
    release = ["other", CHART, "-n", "existing", *values, "--set=nats.existing.url=tls://nats.example:4222"]
    kubernetes.helm("install", *release, "--create-namespace")
    before = kubernetes.objects("existing")
    assert workloads(before).keys() == {"ledger", "policy", "web", "provision"}

    kubernetes.helm("upgrade", *release, "--set=image.tag=9.9.9,provision.retention=400d")
    [(name, job)] = kubernetes.objects("existing")["Job"].items()
    assert name not in before["Job"]
    assert pod_of(job)["containers"][0]["args"] == ["provision", "--retention=400d"]


def test_what_it_renders_governs_a_run(objects, tmp_path, monkeypatch):
    pods = workloads(objects)
    ports = iter(free_ports(15))
    nodes = [{port: next(ports) for port in (4222, 6222, 8222)} for _ in range(3)]
    peers = {f"spendbus-nats-{n}.spendbus-nats-peers:6222": f"localhost:{node[6222]}" for n, node in enumerate(nodes)}
    bus = {"tls://spendbus-nats:4222": ",".join(f"tls://localhost:{node[4222]}" for node in nodes)}

    def wait_for_probes(name, port):
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            url = f"http://127.0.0.1:{port}{pod_of(pods[name])['containers'][0][probe]['httpGet']['path']}"
            until(lambda url=url: status_of(url) == 200, 60)

    with ExitStack() as running:
        for n, node in enumerate(nodes):
            own = {f"0.0.0.0:{port}": f"127.0.0.1:{local}" for port, local in node.items()}
            arguments, _ = localised(pods["nats"], objects, tmp_path / f"nats-{n}", own | peers, f"spendbus-nats-{n}")
            running.enter_context(process([server.find_binary(), *arguments], tmp_path / f"{n}.log"))
        for node in nodes:
            wait_for_probes("nats", node[8222])
            settings = httpx.get(f"http://127.0.0.1:{node[8222]}/varz").json()
            assert settings["tls_required"] and settings["cluster"]["tls_verify"]
            assert settings["jetstream"]["config"]["sync_always"]

        provision, operator = localised(pods["provision"], objects, tmp_path / "provision", bus)
        until(lambda: commands.spendbus(*provision, env=operator).returncode == 0, 60)  # As the Job is retried.
        replicas = [
            (name, next(ports)) for name in ("ledger", "policy", "web") for _ in range(pods[name]["spec"]["replicas"])
        ]
        for name, port in replicas:
            own = {"0.0.0.0": "127.0.0.1", "8321": str(port)}
            arguments, environment = localised(pods[name], objects, tmp_path / str(port), bus | own)
            command = [sys.executable, "-m", "spendbus", *arguments]
            running.enter_context(process(command, tmp_path / f"{name}-{port}.log", env=environment))
        for name, port in replicas:
            wait_for_probes(name, port)
        headers = {"host": "spendbus-web.full.svc", "authorization": f"Bearer {environment['SPENDBUS_VIEW_TOKEN']}"}
        assert status_of(f"http://127.0.0.1:{port}/api/runs", headers=headers) == 200

        assert commands.spendbus("budget", "set", "org", "--limit=1", "--window=month", env=operator).returncode == 0
        for name, value in localised(pods["runner"], objects, tmp_path / "runner", bus)[1].items():
            monkeypatch.setenv(name, value)
        bill = []

        async def agent():
            async with spendbus.meter(budget_usd=100) as metered:
                for _ in range(100):
                    async with metered.call(max_cost_usd=0.1) as call:
                        bill.append(0.1)
                        call.record(model="acme", usage={"input_tokens": 1, "output_tokens": 1}, cost_usd=0.1)

        with pytest.raises(spendbus.BudgetExceeded) as stop:
            asyncio.run(agent())
        assert 1 <= round(sum(bill), 2) <= 1.25
        assert stop.value.outcome.cost_usd == pytest.approx(sum(bill))
        assert commands.spendbus(*provision, env=operator).returncode == 0  # As on an upgrade.
        until(lambda: commands.spendbus_json("budget", "show", "org", env=operator)["spent_usd"] == round(sum(bill), 2))
        assert commands.spendbus("replay", env=operator).returncode == 0
