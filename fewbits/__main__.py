"""`python -m fewbits`."""

import sys

if not sys.flags.safe_path:
    del sys.path[0]  # -m puts the working folder first, where a random.py would hide Python's

from fewbits.cli import main

sys.exit(main())
