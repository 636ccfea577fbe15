import pytest

from spendbus.bus import certificates, server
from tests.infra.kubernetes import free_ports, process
from tests.support import commands
from tests.support.waiting import until


def init(folder, *arguments):
    done = commands.spendbus("init", folder, *arguments)
    assert done.returncode == 0, done.stderr
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_only_the_user_can_read_it(generated):
    assert not [path for path in [generated, *generated.iterdir()] if path.stat().st_mode & 0o077]


def test_running_it_again_keeps_keys_and_hosts(tmp_path):
    first = init(tmp_path, "--host", "Bus.example")
    assert init(tmp_path) == first
    later = init(tmp_path, "--host", "192.0.2.1")
    assert {name for name in first if first[name] != later[name]} == {"server.crt", "values.yaml"}
    assert {"bus.example", "192.0.2.1"} <= certificates.hosts_of(later["server.crt"])


@pytest.mark.parametrize("flag", ["--host=bus:4222", "--host=", "--release=No_Good"])
def test_a_wrong_name_writes_nothing(tmp_path, flag):
    assert commands.spendbus("init", tmp_path / "new", flag).returncode == 2
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["runner.nk", "server.key", "ca.crt"])
def test_a_damaged_secret_is_not_replaced(tmp_path, name):
    init(tmp_path)
    (tmp_path / name).write_text("damaged")
    assert commands.spendbus("init", tmp_path).returncode == 2
    assert (tmp_path / name).read_text() == "damaged"


@pytest.mark.parametrize("existing", [False, True])
def test_a_server_starts_on_it(tmp_path, existing):
    config = init(tmp_path)["nats.conf"].decode()
    port, monitor = free_ports(2)
    environment = {
        "SPENDBUS_HOME": str(tmp_path / "home"),
        "SPENDBUS_NATS_URL": f"nats://127.0.0.1:{port}",
        "SPENDBUS_NATS_CREDS": str(tmp_path / "operator.nk"),
    }
    if existing:
        config = 'listen: "0.0.0.0:4222"\njetstream {store_dir: "/data"}\naccounts {\n include accounts.conf\n}\n'
    else:
        environment["SPENDBUS_NATS_CA"] = str(tmp_path / "ca.crt")
    changes = {"/data": tmp_path / "data", "/etc/nats/tls": tmp_path}
    for old, new in (changes | {"0.0.0.0:4222": f"127.0.0.1:{port}", "0.0.0.0:8222": f"127.0.0.1:{monitor}"}).items():
        config = config.replace(old, str(new))
    (tmp_path / "local.conf").write_text(config)
    with process([server.find_binary(), "--config", tmp_path / "local.conf"], tmp_path / "log"):
        until(lambda: "Server is ready" in (tmp_path / "log").read_text())
        done = commands.spendbus("provision", env=environment)
        assert done.returncode == 0, done.stderr
