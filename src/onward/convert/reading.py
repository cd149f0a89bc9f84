"""An old config, read as its own trainer reads it."""

import json
from pathlib import Path
from typing import Any

import yaml

from onward.settings.load import check_size, read_config


def read_old(path: Path) -> dict[str, Any]:
    return {str(key): value for key, value in read_config(path, _parse).items()}


def _parse(content: bytes, path: Path) -> Any:
    """With PyYAML, in which `no` is false and the last of two equal keys wins."""
    if path.suffix.lower() == ".json":
        return json.loads(content)
    check_size(content, path)
    try:
        return yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise ValueError(error) from None
