"""The diffs of `saltern rollout start --dry-run` and the reasons for failures, with what looks secret masked."""

from __future__ import annotations

import contextlib
import difflib
import hashlib
import re
from typing import Any

__pillar__: Any

MAX_DIFF = 64 << 10
MASK = "********"
SECRET_NAME = re.compile(r"pass|secret|token|credential|private|key(?![a-z])", re.IGNORECASE)
URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
SECRET_ASSIGNMENT = re.compile(r"((?:pass(?:word|wd|phrase)?|secret|token|key)[\"']?=)[^\s&]+", re.IGNORECASE)
WORD = re.compile(r"[^\s\"';,=]+")
# A secret shorter than this is masked only where it stands alone. A word of a secret that is
# shorter than this is not masked.
MIN_WORD = 4


def masked(old: str, new: str, once_secret: list[str]) -> str:
    """Return a masked diff of two files. `once_secret` is what `secret_lines` returned for the old file."""
    known = _secrets(dict(__pillar__))
    # The first two lines would only name the files.
    diff = [*difflib.unified_diff(_lines(old), _lines(new), lineterm="")][2:]
    # If a secret is added, the removed lines most likely hold the secret that it replaces.
    adds_secret = any(secret in line for line in diff if line.startswith("+") for secret in known)

    shown = []
    for line in diff:
        was_secret = _digest(line[1:]) in once_secret or (adds_secret and line.startswith("-"))
        if was_secret or any(secret in line for secret in known):
            shown.append(line[0] + MASK)
            continue
        name = SECRET_NAME.search(line)
        if name:
            line = f"{line[: name.end()]} {MASK}"
        shown.append(URL_CREDENTIALS.sub(MASK, line))
    return "\n".join(shown)[:MAX_DIFF]


def masked_words(text: str, templates: list[dict[str, Any]], staged: dict[str, str]) -> str:
    """Mask a program's error message about these templates, which may quote any line or word of them.

    Such a message often holds words such as "key" and "token", so it is not masked by names as a diff is.
    """
    secrets = _secrets(dict(__pillar__))
    for template in templates:
        secrets += _secrets(template.get("context"))
        for path in (template["destination"], staged[template["destination"]]):
            lines = [line.strip() for line in _lines(path)]
            secrets += lines if template.get("show_changes") is False else map(_secret_value, lines)

    words = [word for secret in secrets for word in WORD.findall(secret) if len(word) >= MIN_WORD]
    found = {secret for secret in (*secrets, *words) if WORD.search(secret) and secret in text}
    patterns = [
        re.escape(secret) if len(secret) >= MIN_WORD else rf"(?<!\w){re.escape(secret)}(?!\w)"
        for secret in sorted(found, key=len, reverse=True)
    ]
    if patterns:
        text = re.sub("|".join(patterns), MASK, text)
    return SECRET_ASSIGNMENT.sub(rf"\1{MASK}", URL_CREDENTIALS.sub(MASK, text))


def secret_lines(paths: list[str]) -> list[str]:
    """Return digests of the lines that hold a pillar secret, since the pillar may have lost it by the next diff."""
    known = _secrets(dict(__pillar__))
    return [_digest(line) for path in paths for line in _lines(path) if any(secret in line for secret in known)]


def _secret_value(line: str) -> str:
    """Return what follows a name that looks secret. Comments are skipped, or their words would mask most messages."""
    name = SECRET_NAME.search(line)
    if not name or line.startswith(("#", "//", ";")):
        return ""
    return re.sub(r"^[\w.-]*[\s\"':=>]*", "", line[name.end() :])


def _digest(line: str) -> str:
    return hashlib.sha256(line.encode()).hexdigest()


def _lines(path: str) -> list[str]:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read().splitlines()
    return []


def _secrets(value: Any, is_secret: bool = False) -> list[str]:
    """Return each line of each value that is under a key that looks secret, at any depth."""
    if isinstance(value, dict):
        found = []
        for key, inner in value.items():
            found += _secrets(inner, is_secret or bool(SECRET_NAME.search(str(key))))
        return found
    if isinstance(value, list):
        return [secret for item in value for secret in _secrets(item, is_secret)]
    if not is_secret:
        return []
    return [line.strip() for line in str(value).splitlines() if line.strip()]
