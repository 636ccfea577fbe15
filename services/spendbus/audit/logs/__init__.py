"""Readers of other tools' logs."""

from spendbus.audit.logs.read import read_logs
from spendbus.audit.logs.sessions import Logs, Session

__all__ = ["Logs", "Session", "read_logs"]
