"""The name under which a uid is shown."""

import pwd

from leased.text import printable


def user_name(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return f"uid {uid}"
