"""Compiled code on disk. A cache that is damaged, full or read-only only costs a compilation."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

import platformdirs

_FILES = 4096  # past that, the older half is removed
_DIGEST = 32  # bytes at the start of a file, which vouch for the rest


def compiled(key: str, compile_: Callable[[], bytes]) -> bytes:
    """What `compile_` gives. `key` holds all that it depends on."""
    folder = Path(os.environ.get("AIOGPU_CACHE_DIR") or platformdirs.user_cache_dir("aiogpu"))
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.kernel"
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST:]).digest() == content[:_DIGEST]:
            return content[_DIGEST:]
    code = compile_()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}.kernel")
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
        names = [name for name in os.listdir(folder) if name.endswith(".kernel")]
        if len(names) > _FILES:
            for old in sorted((folder / name for name in names), key=os.path.getmtime)[
                : _FILES // 2
            ]:
                old.unlink()
    return code
