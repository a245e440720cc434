"""Serves the directories under ROOT as S3 buckets, as far as Salt's `s3fs` asks. Usage: s3.py HOST PORT ROOT"""

import hashlib
import http.server
import pathlib
import sys

HOST, PORT, ROOT = sys.argv[1:]


def listing(bucket):
    items = [
        f"<Contents><Key>{path.relative_to(bucket)}</Key><ETag>{hashlib.md5(path.read_bytes()).hexdigest()}</ETag></Contents>"
        for path in bucket.rglob("*")
        if path.is_file()
    ]
    return f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(items)}</ListBucketResult>".encode()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = pathlib.Path(ROOT + self.path.partition("?")[0])
        body = listing(path) if path.is_dir() else path.read_bytes()
        self.send_response(200 if "Credential=reader/" in self.headers["Authorization"] else 403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


http.server.ThreadingHTTPServer((HOST, int(PORT)), Handler).serve_forever()
