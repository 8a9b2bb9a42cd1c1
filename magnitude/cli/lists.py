"""Options that take a list, as people type one."""

import re

from magnitude.errors import OptionError

MOST_ITEMS = 32
_COUNT = re.compile(r"([0-9]{1,7})(k?)")


def names(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, re.split(r"[,;\s]+", text.lower()))))


def token_counts(text: str, option: str) -> list[int]:
    """Ascending. `4k` is 4,096."""
    found = [_COUNT.fullmatch(item) for item in names(text)]
    counts = {int(each[1]) * (1024 if each[2] else 1) if each else 0 for each in found}
    # The lower limit also catches "4,096", which would be 4 and 96.
    if not 0 < len(counts) <= MOST_ITEMS or min(counts) < 128:
        raise OptionError(
            f"{option} must be up to {MOST_ITEMS} counts of 128 or more, such as 1024,4k: "
            f"{text[:80]!r}"
        )
    return sorted(counts)
