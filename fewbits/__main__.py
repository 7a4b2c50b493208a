"""`python -m fewbits`."""

import sys
from pathlib import Path

if not sys.flags.safe_path:
    # -m puts the working folder first, where a quant.py or service.py would hide our packages.
    del sys.path[0]
    sys.path.append(str(Path(__file__).parent.parent))

from fewbits.cli import main

sys.exit(main())
