"""How people write numbers, gaps and column names."""

import unicodedata
from typing import Any

GROUP_MARKS = "' \u00a0\u202f"
NUMBER_LIKE = rf"^[-+−]?(\d[\d.,{GROUP_MARKS}]*|[.,]\d+)([eE][-+]?\d+)?$"
INFINITY = r"(?i)^[-+]?inf(inity)?$"
NEVER_A_VALUE = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "?")
MISSING = (*NEVER_A_VALUE, "none", "nil", "missing", "-", "--", "–", "—", ".")
"""These words mean a gap in a feature. Those that are not in `NEVER_A_VALUE` may still name a class."""


def header_key(name: Any) -> str:
    """Names match whatever their letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").casefold().split())
