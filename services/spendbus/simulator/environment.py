"""An environment in which a real runtime talks to the simulated provider, and to nothing else."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spendbus.simulator.calls import MODEL

_FOREIGN = ("ANTHROPIC_", "CLAUDE", "OPENCODE_", "OPENAI_", "AGENT_", "SPENDBUS_", "CHAT_THREAD_", "XDG_", "OTEL_")


def without_accounts(environment: Mapping[str, str]) -> dict[str, str]:
    """Less all that could lead to the user's own provider, agent folders or bus."""
    return {
        name: value
        for name, value in environment.items()
        if not name.startswith(_FOREIGN) and not name.lower().endswith("_proxy")
    }


def agent_environment(provider_url: str, home: Path) -> dict[str, str]:
    return {
        "HOME": str(home),
        "CLAUDE_CONFIG_DIR": str(home / ".claude"),
        "CLAUDE_CODE_TMPDIR": str(home / "tmp"),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "ANTHROPIC_BASE_URL": provider_url,
        "ANTHROPIC_API_KEY": "dummy",
    }


def opencode_config(provider_url: str) -> dict[str, Any]:
    rates = {"input": 3, "output": 15, "cache": {"read": 0.3, "write": 3.75}}
    provider = {
        "package": "aisdk:@ai-sdk/anthropic",
        "settings": {"baseURL": f"{provider_url}/v1", "apiKey": "dummy"},
        "models": {MODEL: {"cost": rates}},
    }
    return {
        "update": "disable",
        "share": "disabled",
        "model": f"simulated/{MODEL}",
        "providers": {"simulated": provider},
    }


def opencode_environment(config: Mapping[str, Any], home: Path) -> dict[str, str]:
    switched_off = ("AUTOUPDATE", "MODELS_FETCH", "PROJECT_CONFIG", "CLAUDE_CODE", "FREE_MODELS")
    return {
        "HOME": str(home),
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
        **{f"OPENCODE_DISABLE_{name}": "1" for name in switched_off},
    }
