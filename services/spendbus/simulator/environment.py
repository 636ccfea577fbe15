"""An environment in which a real runtime talks to the simulated provider, and to nothing else."""

from collections.abc import Mapping
from pathlib import Path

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
