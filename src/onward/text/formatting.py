"""Numbers, durations and names as the console, `status` and the report show them."""

from collections.abc import Mapping


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name can't drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 10**7 else f"{value:.4g}"


def format_figures(figures: Mapping[str, float]) -> list[str]:
    return [f"{printable(key)} {format_number(value)}" for key, value in figures.items()]


def format_duration(seconds: float) -> str:
    """In its two largest units, such as "3 h 20 min"."""
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {whole_seconds} s" if minutes else f"{whole_seconds} s"
