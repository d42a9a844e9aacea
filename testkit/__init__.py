"""What the tests of several packages share. It is never published."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
