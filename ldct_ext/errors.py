"""The one exception that users are meant to read."""


class InputError(ValueError):
    """A file or setting that cannot be used. The message is one line, and names the cause."""


def one_line(message: object) -> str:
    """Text that is safe on a terminal, whatever a file's name holds."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in str(message))
