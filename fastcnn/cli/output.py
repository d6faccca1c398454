"""Writing progress and JSON."""

import json
import sys
from typing import Any

_JSON = json.JSONEncoder(ensure_ascii=False, default=str)  # a kept column may hold dates


def say(message: str) -> None:
    print(message, file=sys.stderr)


def json_line(value: Any) -> str:
    # JSON leaves these raw, and some readers end a line at them.
    line = _JSON.encode(value).replace("\x85", "\\u0085")
    return line.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
