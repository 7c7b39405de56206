"""What a section hands to the page: tables, and targets that it met or missed."""

from typing import NamedTuple


class Target(NamedTuple):
    what: str
    goal: str
    measured: str
    met: bool


def at_least(what, value, goal, form):
    return Target(what, f"at least {form.format(goal)}", form.format(value), value >= goal)


def at_most(what, value, goal, form):
    return Target(what, f"at most {form.format(goal)}", form.format(value), value <= goal)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def seconds(value):
    if value is None:
        return ""
    return f"{value * 1000:.3g} ms" if abs(value) < 0.1 else f"{value:.{2 if value < 10 else 1}f} s"


def megabytes(count):
    return f"{count / 1e6:,.{0 if abs(count) >= 1e8 else 1 if abs(count) >= 1e6 else 2}f} MB"


def yes(truth):
    return "yes" if truth else "no"
