"""Makes workers wait for each other as they load a model, which only concurrent ones can pass.

Each leaves a file in the folder MEET_IN, named by its process id, with its number of threads. It
then waits until the folder has MEET_COUNT files.
"""

import os
import sys
import time
from pathlib import Path


def meet(event, arguments):
    is_config = event == "open" and str(arguments[0]).endswith("config.json")
    if is_config and "transformers" in sys._getframe(1).f_code.co_filename:
        folder, deadline = Path(os.environ["MEET_IN"]), time.monotonic() + 240
        (folder / str(os.getpid())).write_text(str(sys.modules["torch"].get_num_threads()))
        while len(os.listdir(folder)) < int(os.environ["MEET_COUNT"]):
            if time.monotonic() > deadline:
                os._exit(70)
            time.sleep(0.05)


if "MEET_IN" in os.environ:
    sys.addaudithook(meet)
