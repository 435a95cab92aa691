"""`hocket batch` as a Ray job, on a cluster that has Hocket's dependencies:

ray job submit --working-dir . -- python scripts/batch_job.py MODEL -i IN -o OUT
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # The job runs the code that it brought.
    from hocket.cli.main import main

    sys.exit(main(["batch", *sys.argv[1:]]))
