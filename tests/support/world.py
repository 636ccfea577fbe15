import json
import os
from contextlib import ExitStack
from pathlib import Path

import psutil
from claude_agent_sdk import ClaudeAgentOptions

from spendbus.simulator.agents import PROMPT
from spendbus.simulator.calls import MODEL
from spendbus.simulator.environment import agent_environment, opencode_config, opencode_environment
from spendbus.simulator.provider import Provider
from tests.support import commands


class World(ExitStack):
    """A real runtime with a home of its own, and the simulated provider that it talks to."""

    def __init__(self, folder: Path, runtime="claude"):
        super().__init__()
        self.runtime = runtime
        self.home = folder / "agent"
        self.home.mkdir(parents=True)
        self.provider = None
        self.config = {}
        """Laid over OpenCode's configuration."""
        self._variables = {}
        self._model_settings = {}

    def script(self, script):
        """A new provider, with an empty bill."""
        self.provider = self.enter_context(Provider(script))
        return self.provider

    @property
    def env(self):
        if self.runtime == "claude":
            return agent_environment(self.provider.url, self.home) | self._variables
        config = opencode_config(self.provider.url) | self.config
        models = config["providers"]["simulated"]["models"]
        models |= {"mystery-1": {}, "free-1": {"cost": {"input": 0, "output": 0}}}
        models[MODEL] |= self._model_settings
        return opencode_environment(config, self.home)

    def compact_early(self):
        """From about 80,000 tokens of context."""
        self._variables["CLAUDE_AUTOCOMPACT_PCT_OVERRIDE"] = "40"
        self._model_settings["limit"] = {"context": 100_000, "output": 8_000}

    def put_subagents_on(self, model):
        self._variables["CLAUDE_CODE_SUBAGENT_MODEL"] = model
        self.config["agents"] = {"general": {"model": f"simulated/{model}"}}

    def options(self, **more):
        return ClaudeAgentOptions(**{"env": self.env, "cwd": self.home, "model": MODEL} | more)

    def start(self, *flags, prompt=PROMPT, model=MODEL, env=None, **how):
        arguments = ["--runtime", self.runtime, "--model", model, "--cwd", self.home, "--json", *flags]
        return commands.start("run", prompt, *arguments, env=self.env | (env or {}), **how)

    def finish(self, process):
        """The outcome, with the exit status and stderr beside it."""
        done = commands.finish(process)
        assert done.stdout, done.stderr
        return json.loads(done.stdout) | {"status": done.returncode, "stderr": done.stderr}

    def run(self, *flags, **how):
        return self.finish(self.start(*flags, **how))

    def processes(self):
        """The live processes that work in the agent's folder."""
        return [
            process
            for process in psutil.process_iter(["cwd", "status"])
            if process.info["cwd"] == os.path.realpath(self.home) and process.info["status"] != psutil.STATUS_ZOMBIE
        ]


def log_lines(stderr, event):
    lines = [json.loads(line) for line in stderr.splitlines() if line.startswith("{")]
    return [line for line in lines if line["event"] == event]
