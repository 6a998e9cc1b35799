"""The one exception that users are meant to read."""


class InputError(ValueError):
    """A file or setting that cannot be used. The message is one line, and names the cause."""


def one_line(message: object) -> str:
    """Text that is safe on a terminal, whatever a file's name holds."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in str(message))


def error_lines(*errors: object) -> str:
    """What a command prints as it exits."""
    return "\n".join(f"ldct: error: {one_line(error)}" for error in errors)
