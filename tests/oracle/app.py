"""A small HTTP service for the rollout tests: `app.py DIR` restarts it on the settings in `DIR/app.conf`."""

import contextlib
import http.server
import os
import pathlib
import signal
import sys
import time

directory = pathlib.Path(sys.argv[1])
with (directory / "starts").open("a") as starts:
    starts.write((directory / "app.conf").read_text().split()[-1] + "\n")
with contextlib.suppress(FileNotFoundError, ProcessLookupError):
    os.kill(int((directory / "pid").read_text()), signal.SIGKILL)
# The service stays down long enough for a probe to see it. The file `hold` keeps it down for longer.
time.sleep(0.3)
while (directory / "hold").exists():
    time.sleep(0.05)
host, port, word = (directory / "app.conf").read_text().split()
if (directory / "refuse").exists():
    sys.exit("refused to start")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(500 if word == "bad" else 200)
        self.end_headers()
        self.wfile.write(word.encode())


server = http.server.HTTPServer((host, int(port)), Handler)
if pid := os.fork():
    (directory / "pid").write_text(str(pid))
    sys.exit()
server.timeout = 0.5
# The server ends when the test's folder is removed.
while directory.exists():
    server.handle_request()
