"""Preloaded in a child, this stands in for the engine, and misbehaves as the model's name says."""

import json
import os
import signal
import sys
import tempfile
import time
import types
from pathlib import Path

import numpy as np

from quant.api.errors import InputError
from quant.api.report import DataSummary

requests_seen = []


def handle(request, progress, metric):
    script = getattr(request, "model", None) or request.data
    requests_seen.append(script)
    print("chatter")
    Path(tempfile.gettempdir(), "litter").touch()
    if hasattr(request, "output"):
        Path(request.output).write_bytes(b"half")
    progress(str(os.getpid()), np.float32(0.5))
    match script:
        case "refuse":
            raise InputError("bad_data", "No good.", "preprocess")
        case "bug":
            raise KeyError("oops")
        case "abort":
            os.abort()
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "sleep":
            time.sleep(60)
        case "hog":
            hoard = np.ones(400 << 20, np.uint8)
            time.sleep(60 * int(hoard[0]))
    return DataSummary(format=json.dumps(dict(os.environ)), samples=len(requests_seen), arrays=[])


engine = sys.modules["quant.engine"] = types.ModuleType("quant.engine")
engine.handle = handle
