"""What users stored with a released commit must still load and give the right values."""

from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
