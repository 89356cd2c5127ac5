"""Writing a user's file so that a failure leaves the old one whole."""

import contextlib
import os
import shutil
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """Replace the file's content in one step. A link stays a link, and the file keeps its mode."""
    path = path.resolve()
    draft = path.with_name(f".leased-{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
