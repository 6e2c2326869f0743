"""Reads a config.json."""

import json
import os
from pathlib import Path
from typing import Any

MAX_BYTES = 4 << 20


def read_config_file(location: str | os.PathLike[str]) -> dict[str, Any]:
    """`location` is the file or its folder. UTF-8, UTF-16 and UTF-32 are read, with or without a BOM."""
    path = Path(os.path.expanduser(location))
    if path.is_dir():
        path /= "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file; give a config.json, or a local model folder that holds one")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB, too large for a config.json")
    try:
        config = json.loads(data)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode text ({error}); save it as UTF-8") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply for a config.json") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
    return config
