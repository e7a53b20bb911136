"""Settings as text, for labels and file names."""

import re

from dacrl.common.config import Settings


def slugify(text: str) -> str:
    """Safe as part of a file name on any system."""
    return re.sub(r"[^A-Za-z0-9_=.-]+", "_", text).strip(".")[:60]


def format_settings(settings: Settings) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())
