"""The one exception that means "you can fix this": the command line prints it without a traceback."""


class CourseError(ValueError):
    """A setting, name or file is wrong, and the message says which."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of a library's message, or the error's repr if the message is empty."""
    return (str(error).strip() or repr(error)).splitlines()[0]
