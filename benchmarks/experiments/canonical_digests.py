"""Which code digests are the same method, according to benchmarks/equivalent_digests.json."""

import functools
import json
from pathlib import Path

DIGESTS_PATH = Path(__file__).resolve().parents[1] / "equivalent_digests.json"
COMMON = "dacrl"  # the name of common/'s digest, in that file and in a run's config.json


@functools.cache
def read_digest_groups() -> dict[str, list[str]]:
    """For common/ and each shipped script, its equivalent digests. The first is the canonical one."""
    entries = json.loads(DIGESTS_PATH.read_bytes())
    return {name: [entry["digest"] for entry in group] for name, group in entries.items()}


def get_canonical_digest(digest: str) -> str:
    """The first digest of this one's group, or itself if it is not listed."""
    return next((group[0] for group in read_digest_groups().values() if digest in group), digest)


def get_canonical_common_digest(digests: dict[str, str]) -> str:
    """`digests` is that of a run's segment. A run of format 1 has none, and counts as commit 2086f25's."""
    return get_canonical_digest(digests.get(COMMON, "2086f25"))
