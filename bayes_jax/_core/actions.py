"""The actions that are not the user's own. Those count from 0."""

from typing import Final

REJECT: Final = -1
"""The action for a row whose class is in doubt."""
OUTLIER: Final = -2
"""The action for a row far from every class."""
INVALID: Final = -3
"""The action for a row that cannot be scored, or for any row under an invalid model or rule."""
