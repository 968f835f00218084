"""How people write numbers, gaps and column names."""

import unicodedata
from typing import Any

GROUP_MARKS = "'’ \u00a0\u2009\u202f"
NUMBER_WITH = {
    mark: rf"^[-+−]?((\d+([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|(?i:inf(inity)?)|"
    rf"[1-9]\d{{0,2}}(([{group}]\d{{3}})+|([{GROUP_MARKS}]\d{{3}})+)([{mark}]\d*)?)$"
    for mark, group in (".,", ",.")
}
"""The pattern of a number, for each decimal mark."""
NUMBER = "|".join(NUMBER_WITH.values())
NEVER_A_VALUE = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "?")
MISSING = (*NEVER_A_VALUE, "none", "nil", "missing", "-", "--", "–", "—", ".")
"""These words mean a gap among numbers or Booleans. Among other words, only `NEVER_A_VALUE` do."""


def header_key(name: Any) -> str:
    """Names match whatever their letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").casefold().split())
