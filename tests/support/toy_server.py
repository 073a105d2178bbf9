"""A server's life without a model: `toy_server.py PORT NOTES HABIT ...`.

It writes its port and its processes into the file NOTES. It answers every GET.
"""

import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

port, notes, *habits = sys.argv[1:]
sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
children = [
    subprocess.Popen(sleeper),
    subprocess.Popen(sleeper, start_new_session=True),  # as a daemon does
    subprocess.Popen(sleeper, env={}, preexec_fn=os.setpgrp),  # vLLM overwrites its environment
]
with open(notes, "a") as file:
    pids = [os.getpid(), *(child.pid for child in children)]
    print(json.dumps({"port": int(port), "pids": pids, "worker": os.getppid()}), file=file)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "toy"}]}')


if "waits" in habits:  # until the test has taken the port, or has seen enough
    while not os.path.exists(f"{notes}.go"):
        if "writes" in habits:
            print("compiling one more kernel, for a batch of another size")
        time.sleep(0.02)
ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
