"""Write files atomically, so that an interrupted write leaves the previous contents."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds.

    Missing parent directories are created, symbolic links are followed, and a replaced file keeps
    its permissions.
    """
    target_path = Path(path).expanduser().resolve()
    if target_path.is_dir():
        raise ValueError(f"path must name a file, but {path} is a directory")
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex[:12]}.{target_path.name[-100:]}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target_path.exists():
            temporary_path.chmod(target_path.stat().st_mode)
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
