"""How benchmarks print their tables and their figures."""

import math


def print_table(titles, rows):
    """Print a Markdown table. Each row is printed as soon as it is ready."""
    print("|", " | ".join(titles), "|")
    print("|", " | ".join("---" for _ in titles), "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def rounded(number, digits=2):
    """Write a number to a few significant digits, without an exponent."""
    decimals = digits - 1 - math.floor(math.log10(abs(number) or 1))
    return f"{round(number, decimals):,.{max(decimals, 0)}f}"


def duration(seconds):
    """Write a time in the unit that suits it."""
    units = ("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9)
    unit, size = next((each for each in units if abs(seconds) >= each[1]), units[-1])
    return f"{rounded(seconds / size)} {unit}"
