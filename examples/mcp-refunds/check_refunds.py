"""Exits with 0 if the workspace's ledger has exactly one refund of order A-1001."""

import csv
import sys
from pathlib import Path

with Path("refunds.csv").open(newline="") as ledger:
    refund_count = sum(row["order_id"] == "A-1001" for row in csv.DictReader(ledger))
if refund_count != 1:
    sys.exit(f"A-1001 was refunded {refund_count} times")
