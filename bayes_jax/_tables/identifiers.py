"""Tells the columns that only identify a row from features. In a sorted table they would seem to predict."""

import re

import numpy as np
from jaxtyping import Real

from bayes_jax._inputs.schema import MAX_LEVELS

MIN_ROWS_FOR_AN_ID = 20
"""In a shorter table, a feature may well count up, or differ in every row."""
MIN_ROWS_FOR_AN_OFFSET_COUNTER = 100
"""A count from neither 0 nor 1 must be this long, since it may be one of ages or temperatures."""
MIN_ROWS_PER_VALUE = 5
"""Categories with digits in them, or with the name of an ID, are doubtful if they have fewer rows each."""
YEARS = range(1700, 2101)
MIN_SINGLE_STEPS = 0.7
"""A counter that has lost some rows still goes on by 1 in this share of its steps."""
ID_NAME = r"((?i:(^|[ _.-])id)|[a-z]I[dD])[ _]?\d*$"
ID_ENDING = r"(?i)\w{4}id$"
"""Such a name may be a word too, so its numbers must also be in order."""
COUNTER_NAME = r"(?i)(index|idx|#|n[or]\.?|row([ _.-]?(names?|n[or]\.?|num(ber)?))?)$"
TIME_NAME = r"(?i)(.*[ _.-])?(age|year|month|week|day|hour|time)s?$"


class IdEvidence:
    """Follows a column's numbers from batch to batch."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.has_id_name = bool(re.search(ID_NAME, name))
        self.has_counter_name = bool(re.match(COUNTER_NAME, name))
        self.are_whole = True
        """Whether no number is negative or has a fraction, so that they could be codes."""
        self.rows = 0
        self.first = self.last = 0.0
        self.directions = {-1, 1}
        """The numbers have only fallen, or only risen, if that is still among these."""
        self.single_steps = 0
        self.values: set[float] = set()
        """The first different numbers, if the name makes them matter."""
        self.sampled_rows = 0

    def add(self, numbers: Real[np.ndarray, " rows"]) -> None:
        """The numbers have no gaps."""
        if not self.are_whole or not len(numbers):
            return
        has_fractions = numbers.dtype.kind == "f" and (numbers != np.floor(numbers)).any()
        self.are_whole = bool(not has_fractions and numbers.min() >= 0)
        first = float(numbers[0])
        last = float(numbers[-1])
        if self.directions:
            steps = np.diff(numbers.astype(float), prepend=[self.last] if self.rows else [])
            self.directions = {sign for sign in self.directions if (sign * steps > 0).all()}
            self.single_steps += int(np.count_nonzero(abs(steps) == 1))
        if (self.has_id_name or self.has_counter_name) and len(self.values) < MIN_ROWS_FOR_AN_OFFSET_COUNTER:
            self.values.update(np.unique(numbers).tolist())
            self.sampled_rows += len(numbers)
        self.first = self.first if self.rows else first
        self.last = last
        self.rows += len(numbers)

    def against_numbers(self) -> str | None:
        """Why a column of numbers is no feature, if it is none."""
        if not (self.are_whole and self.rows):
            return None
        if self.has_id_name:
            return "an ID" if len(self.values) > min(MAX_LEVELS, self.rows / 2) else None
        is_long = self.rows >= MIN_ROWS_FOR_AN_ID
        if is_long and self.directions and re.search(ID_ENDING, self.name):
            return "an ID"
        counts = bool(self.directions) and self.single_steps >= MIN_SINGLE_STEPS * (self.rows - 1)
        # Shuffled or filtered rows keep their numbers, and then only the name tells.
        if self.has_counter_name and len(self.values) == self.sampled_rows and (is_long or counts):
            return "counts the rows"
        if not (counts and is_long) or re.match(TIME_NAME, self.name):
            return None
        low, high = sorted((int(self.first), int(self.last)))
        are_years = low in YEARS and high in YEARS
        is_counter = low <= 1 or (self.rows >= MIN_ROWS_FOR_AN_OFFSET_COUNTER and not are_years)
        return "counts the rows" if is_counter else None

    def against_categories(self, values: int, rows: int) -> str | None:
        """Why a column with that many different values in that many rows is no feature, if it is none."""
        if self.has_id_name and values > min(max(MAX_LEVELS, rows / MIN_ROWS_PER_VALUE), rows / 2):
            return "an ID"
        return "seldom repeats" if values >= MIN_ROWS_FOR_AN_ID and values > rows / 2 else None
