"""The dashboard as a process, and a browser to look at it."""

import json
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

from tests.support import commands
from tests.support.tools import tool
from tests.support.waiting import until

VIEW, ABORT = "a-token-for-viewing", "a-token-for-aborting"
TOKENS = {"SPENDBUS_VIEW_TOKEN": VIEW, "SPENDBUS_ABORT_TOKEN": ABORT}


class Dashboard:
    def __init__(self, env):
        self.process = commands.start("dashboard", "--port", 0, "--no-browser", env=TOKENS | env)

    def __enter__(self):
        try:
            self.url = self.process.stdout.readline().partition("/#")[0]
            assert self.url, self.process.stderr.read()
            self.port = urlsplit(self.url).port
            until(lambda: self.ask("/readyz")[0] == 200, 100)
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        assert commands.finish(self.process).returncode == 0

    def link(self, token):
        return f"{self.url}/#token={token}"

    @contextmanager
    def open(self, path, token=VIEW, method="GET", **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request(method, path, headers=({"authorization": f"Bearer {token}"} if token else {}) | headers)
            yield connection.getresponse()
        finally:
            connection.close()

    def ask(self, *request, **headers):
        """The status and the JSON."""
        with self.open(*request, **headers) as response:
            return response.status, json.load(response)

    def get(self, path):
        status, answer = self.ask(path)
        assert status == 200, answer
        return answer


@contextmanager
def chromium():
    path = tool("chromium", "install it with `apt-get install chromium`")
    quiet = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
    quiet.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=quiet) as browser:
        yield browser
