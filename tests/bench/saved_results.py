"""Files that released versions wrote. Never regenerate them: add one for each new format."""

import json
from pathlib import Path

STORED = Path(__file__).parent / "stored"
REPORT_FILE = STORED / "report-1.json"
[ASV_FILE] = STORED.glob("asv/*/*-*.json")


def read_json(path):
    return json.loads(Path(path).read_text())


def read_entries(section="comparisons"):
    """Return the entries by name, for each comparison in out.json."""
    comparisons = read_json("out.json")[section]
    return [{entry["name"]: entry for entry in comparison["entries"]} for comparison in comparisons]
