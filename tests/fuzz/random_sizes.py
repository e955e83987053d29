"""Holds the inferred sizes of many random programs to NumPy: `random_sizes.py COUNT [FIRST]`."""

import sys
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "support"))
from size_programs import Program

count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
compared = failed = 0
for seed in range(first, first + count):
    try:
        compared += Program(seed).check()
    except Exception:
        failed += 1
        print(f"seed {seed}: {traceback.format_exc(limit=-1)}", flush=True)
print(f"{count:,} programs, {compared:,} sizes compared, {failed:,} failed")
sys.exit(bool(failed))
