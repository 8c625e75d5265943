"""Large numbers as people write them."""


def short(count: float) -> str:
    """125M, 1.31B."""
    return _scaled(count, 1000, ("", "K", "M", "B", "T"))


def in_bytes(count: float) -> str:
    return _scaled(count, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def duration(seconds: float) -> str:
    for length, unit in ((2 * 86400, "d"), (2 * 3600, "h"), (2 * 60, "min")):
        if seconds >= length:
            return f"{2 * seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


def _scaled(count: float, base: int, units: tuple[str, ...]) -> str:
    power = 0
    while abs(count) >= 999.5 and power < len(units) - 1:
        count, power = count / base, power + 1
    return f"{count:.3g}{units[power]}"
