"""`rd.choose`: a constant whose value the compiler picks."""


def choose(*values: int) -> tuple[int, ...]:
    """The values among which the compiler is to pick."""
    return values
