"""File access for the readers: compression, companion files, XML, and errors that name the file."""

import gzip
import os
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO, cast
from xml.parsers import expat

XML_CHUNK_SIZE = 1 << 16  # bytes


class FileError(ValueError):
    """A file cannot be read. The message begins with its path."""


@contextmanager
def attribute_errors(path: Path) -> Iterator[None]:
    """Convert errors that the content of `path` causes within the block to a FileError."""
    try:
        yield
    except FileError:
        raise
    except UnicodeDecodeError as error:
        raise FileError(f"{path}: this is not UTF-8 text; save it as CSV UTF-8 ({error})") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FileError(f"{path}: the gzip data is truncated or corrupt ({error})") from None
    except ValueError as error:
        raise FileError(f"{path}: {str(error).strip()}") from error


def warn_about_file(path: Path, message: str) -> None:
    """Issue a warning that begins with the file's name."""
    warnings.warn(f"{path.name}: {message}", stacklevel=2)


def check_input_path(name: str, value: object, alternative: str = "") -> Path:
    """Return the argument `name` as a file's path. `alternative` is any other accepted type."""
    if not isinstance(value, str | os.PathLike):
        expected = f"a file name or {alternative}" if alternative else "a file name"
        raise ValueError(f"{name} must be {expected}, got {value!r:.60}")
    if (path := Path(value).expanduser()).is_dir():
        raise ValueError(f"{name} must name a file, but {path} is a directory")
    return path


def open_bytes(path: Path) -> BinaryIO:
    """Open a file for binary reading, through gzip if its name ends in .gz."""
    return cast(BinaryIO, gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def get_stem(path: Path) -> str:
    """Return the file's name without its extension and without .gz."""
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def find_sibling_file(path: Path, name: str) -> Path | None:
    """Find the file `name` or `name`.gz in the directory of `path`, ignoring letter case."""
    names = name.lower(), f"{name.lower()}.gz"
    return min((file for file in path.parent.iterdir() if file.name.lower() in names), default=None)


def parse_xml(
    path: Path,
    handle_start: Callable[[str, dict[str, str]], None],
    handle_end: Callable[[str], object] | None = None,
    handle_comment: Callable[[str], None] | None = None,
    root: str | None = None,
) -> None:
    """Stream an XML file through the handlers. Errors, also the handlers', name the line."""

    def handle_root(tag: str, attributes: dict[str, str]) -> None:
        if root and tag != root:
            raise ValueError(f"the root element must be <{root}>, got <{tag}>")
        parser.StartElementHandler = handle_start
        handle_start(tag, attributes)

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = handle_root, handle_end
    parser.CommentHandler = handle_comment
    with attribute_errors(path), open_bytes(path) as file:
        try:
            while chunk := cast(BufferedIOBase, file).read1(XML_CHUNK_SIZE):
                parser.Parse(chunk)
            parser.Parse(b"", True)
        except (expat.ExpatError, EOFError) as error:
            line = parser.CurrentLineNumber
            raise ValueError(f"the XML is truncated or invalid at line {line} ({error})") from None
        except KeyError as error:
            raise ValueError(f"line {parser.CurrentLineNumber}: {error} is missing") from None
        except (ValueError, LookupError) as error:  # LookupError: an unknown encoding
            raise ValueError(f"line {parser.CurrentLineNumber}: {error}") from None
