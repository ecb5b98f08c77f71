"""Log events for checked requests, and the JSON log format.

An event names tokens and their paths. It contains no other client text, so it is safe to log.
"""

import json
import logging
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ..core.results import Finding

log = logging.getLogger("special_token_guard")

MAX_LOCATIONS = 10
_FIELD_NAME = re.compile(r"[A-Za-z_]{0,24}|[0-9]{1,6}")


class Event(NamedTuple):
    action: str  # a mode, "refused", or in the mode `report` "would refuse"
    code: str = ""  # the error code of a refusal
    findings: int = 0
    locations: tuple[tuple[str, str], ...] = ()  # (token or "", path), at most MAX_LOCATIONS

    @classmethod
    def from_findings(cls, action: str, findings: Sequence[Finding]) -> Event:
        listed = findings[:MAX_LOCATIONS]
        paths = {path: mask_path(path or "") for path in {finding.path for finding in listed}}
        # A heuristic match is arbitrary client text, so it is not logged.
        locations = tuple(
            ("(unknown)" if finding.family == "unknown" else finding.spelling, paths[finding.path])
            for finding in listed
        )
        return cls(action, "", len(findings), locations)

    def log(self, route: str, **extra_fields: str | None) -> None:
        """Log one line of ASCII. `extra_fields`, such as a request id, go in its JSON form."""
        locations = [
            f"{token!a} at {path}" if token else f"at {path}" for token, path in self.locations
        ]
        action = f"{self.action} ({self.code})" if self.code else self.action
        count = [f"{self.findings} token(s)"] if self.findings else []
        fields = {
            "action": self.action,
            "code": self.code or None,
            "route": route[:100],
            "findings": self.findings,
            "places": [{"token": token or None, "path": path} for token, path in self.locations],
        }
        line = ", ".join([f"{action} {route[:100]!a}", *count, *locations])
        log.warning("%s", line, extra={"stg": fields | extra_fields})


class JsonFormatter(logging.Formatter):
    """Formats a record of any logger as one line of ASCII JSON."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "stg", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def mask_path(path: str) -> str:
    """Replace each key of `path` that is not shaped like a field name: keys are client text."""
    return "/".join([key if _FIELD_NAME.fullmatch(key) else "*" for key in path.split("/")])
