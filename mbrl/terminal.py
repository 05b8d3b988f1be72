"""Escaping of text that may reach a terminal."""

import re

# C0 and C1 controls except tab and newline, and the overrides of the text direction.
_CONTROL_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    r"""Return `text` with escapes such as `\x1b` in place of characters that terminals execute."""
    return _CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)
