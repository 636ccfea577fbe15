"""Settings. An argument overrides the environment, which overrides the default. An empty variable is unset."""

import math
import os
import re
import zoneinfo
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack, cast, get_args

import platformdirs

from spendbus.errors import SettingsError
from spendbus.prices import Prices
from spendbus_events.budgets import THREAD
from spendbus_events.decisions import Notice
from spendbus_events.envelope import MAX_LABELS, MAX_NAME_LENGTH
from spendbus_events.limits import Limits, OnUnpriced
from spendbus_events.money import MAX_USD, to_nano_usd, to_usd
from spendbus_events.runs import Origin

T = TypeVar("T")

BUS_VARIABLES = ("SPENDBUS_NATS_URL", "SPENDBUS_NATS_CREDS", "SPENDBUS_NATS_CA")
WEB_SECRETS = ("SPENDBUS_VIEW_TOKEN", "SPENDBUS_ABORT_TOKEN", "SPENDBUS_WEBHOOK_URL", "SPENDBUS_WEBHOOK_SECRET")
DEFAULT_TIMEOUT_S = 3600.0
MAX_TIMEOUT_S = 366 * 24 * 3600
_LABEL_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")


@dataclass(frozen=True)
class Site:
    """Where this host keeps its files, and which bus it uses. With no URL, that is the embedded one."""

    home: Path
    nats_url: str | None = None
    nats_creds: Path | None = None
    nats_ca: Path | None = None
    flush_s: float = 10
    """How long an ended run tries to deliver its outbox."""

    @classmethod
    def from_environment(cls) -> "Site":
        home = _variable("SPENDBUS_HOME") or platformdirs.user_data_dir("spendbus")
        url = _variable("SPENDBUS_NATS_URL")
        if not url and _variable("SPENDBUS_NO_EMBEDDED"):
            raise SettingsError("SPENDBUS_NATS_URL must be set here: a bus of its own would escape the shared budgets")
        creds, ca = (_file_for(url, name) for name in BUS_VARIABLES[1:])
        return cls(Path(home).expanduser().absolute(), url, creds, ca, seconds_in("SPENDBUS_FLUSH_S", cls.flush_s))


def _file_for(url: str | None, variable: str) -> Path | None:
    if not (text := _variable(variable)):
        return None
    if not url:
        raise SettingsError(f"{variable} is set but SPENDBUS_NATS_URL is not; set both, or neither")
    if not (path := Path(text).expanduser().absolute()).is_file():
        raise SettingsError(f"{variable} names {text!r}, which is not a file")
    return path


class RunOptions(TypedDict, total=False):
    """The keyword arguments of every way to start a run. docs/library.md describes them."""

    budget_usd: float | None
    timeout_s: float | None
    labels: Mapping[str, str] | None
    prices: str | os.PathLike[str] | None
    on_unpriced: OnUnpriced | None
    observe: bool
    thread: str | None
    resume: str | None
    state_tool: str | None
    on_notice: Callable[[Notice], object] | None


@dataclass(frozen=True)
class RunSettings:
    site: Site
    limits: Limits
    timeout_s: float
    labels: dict[str, str]
    prices: Prices
    resume: str | None
    state_tool: str | None
    on_notice: Callable[[Notice], object] | None
    sdk_ceiling_usd: float | None
    thread_cap_nano_usd: int | None = None
    origin: Origin = "live"


def run_settings(max_budget_usd: float | None = None, **options: Unpack[RunOptions]) -> RunSettings:
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    ceiling = _setting(amount_nano_usd, "the SDK ceiling", max_budget_usd, "AGENT_MAX_BUDGET_USD")
    budget = _setting(amount_nano_usd, "the budget", options.get("budget_usd"), "AGENT_BUDGET_USD")
    on_unpriced = _setting(checked_on_unpriced, "on_unpriced", options.get("on_unpriced"), "SPENDBUS_ON_UNPRICED")
    labels = parse_labels("SPENDBUS_LABELS", (_variable("SPENDBUS_LABELS") or "").split(","))
    labels |= options.get("labels") or {}
    if (thread := options.get("thread")) is not None:
        labels[THREAD] = thread
    state_tool = options.get("state_tool")
    return RunSettings(
        site=Site.from_environment(),
        limits=Limits(
            budget_nano_usd=budget or ceiling or Limits().budget_nano_usd,
            observe=bool(options.get("observe")),
            on_unpriced=on_unpriced or "continue",
        ),
        timeout_s=_timeout_s(options.get("timeout_s")),
        labels=checked_labels(labels),
        prices=price_settings(options.get("prices")),
        resume=options.get("resume"),
        state_tool=checked_name("the state tool", state_tool) if state_tool else None,
        on_notice=options.get("on_notice"),
        sdk_ceiling_usd=to_usd(ceiling) if ceiling else None,
        thread_cap_nano_usd=_setting(amount_nano_usd, "", None, "CHAT_THREAD_MAX_COST_USD"),
    )


def price_settings(path: str | os.PathLike[str] | None) -> Prices:
    path = path or _variable("SPENDBUS_PRICES")
    return Prices.load(Path(path).expanduser()) if path else Prices()


def amount_nano_usd(name: str, usd: object) -> int:
    return max(1, to_nano_usd(_positive(name, usd, "US dollars", MAX_USD)))


def parse_labels(name: str, pairs: list[str]) -> dict[str, str]:
    labels = {}
    # Taken whole, `user=a,team=b` would be one user's name, and escape both budgets.
    parted = (part for each in pairs for part in re.split(rf",(?=\s*{_LABEL_KEY.pattern}\s*=)", each))
    for pair in filter(str.strip, parted):
        key, equals, value = pair.partition("=")
        if not equals:
            raise SettingsError(f"{name} takes key=value, not {pair!r}")
        labels[key.strip()] = value.strip()
    return labels


def checked_labels(labels: dict[str, str]) -> dict[str, str]:
    if len(labels) > MAX_LABELS:
        raise SettingsError(f"at most {MAX_LABELS} labels are allowed, not {len(labels)}")
    for key, value in labels.items():
        if not isinstance(key, str) or not _LABEL_KEY.fullmatch(key):
            raise SettingsError(f"the label key {key!r} must be a letter, then up to 63 letters, digits, _ . or -")
        checked_name(f"the label {key}", value)
    return labels


def checked_name(name: str, text: object) -> str:
    if not isinstance(text, str) or len(text) > MAX_NAME_LENGTH or text != text.encode(errors="replace").decode():
        raise SettingsError(f"{name} must be text of at most {MAX_NAME_LENGTH} characters, not {text!r:.80}")
    return text


def zone_name(text: str) -> str:
    """As the time zone database spells it."""
    names = {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime"}}
    if text.lower() not in names:
        raise SettingsError(f"{text!r} is no time zone; give a name such as UTC or Europe/Berlin")
    return names[text.lower()]


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _setting(parse: Callable[[str, Any], T], name: str, argument: object, variable: str) -> T | None:
    if argument is not None:
        return parse(name, argument)
    return parse(variable, text) if (text := _variable(variable)) else None


def _positive(name: str, value: Any, unit: str, most: float) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 < number <= most:
        raise SettingsError(f"{name} must be a number of {unit} above 0 and at most {most:,}, not {value!r}")
    return number


def seconds_in(variable: str, default_s: float) -> float:
    return _positive(variable, _variable(variable) or default_s, "seconds", MAX_TIMEOUT_S)


def _timeout_s(argument: float | None) -> float:
    if argument is not None:
        return _positive("the timeout", argument, "seconds", MAX_TIMEOUT_S)
    if text := _variable("AGENT_TIMEOUT_MS"):
        return _positive("AGENT_TIMEOUT_MS", text, "milliseconds", MAX_TIMEOUT_S * 1000) / 1000
    return DEFAULT_TIMEOUT_S


def checked_on_unpriced(name: str, value: object) -> OnUnpriced:
    if (word := str(value).lower()) not in get_args(OnUnpriced):
        raise SettingsError(f"{name} must be continue or stop, not {value!r}")
    return cast(OnUnpriced, word)
