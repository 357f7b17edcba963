"""A guest's web server: it repeats what it was asked, streams, and echoes over a WebSocket."""

import base64
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

release = threading.Event()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            digest = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
            accept = f"Sec-WebSocket-Accept: {base64.b64encode(digest).decode()}"
            self.begin("101 Switching Protocols", "Connection: upgrade", "Upgrade: websocket", accept)
            length, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
            text = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(length)))
            self.wfile.write(bytes([0x81, length]) + text)
            self.close_connection = True
        elif self.path == "/stream":
            self.begin("200 OK", "Transfer-Encoding: chunked")
            self.wfile.write(b"5\r\nfirst\r\n")
            release.wait()
            self.wfile.write(b"4\r\nlast\r\n0\r\n\r\n")
        else:
            body = f"{self.path}\n{self.headers}".lower().encode()
            self.begin("200 OK", f"Content-Length: {len(body)}")
            self.wfile.write(body)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.server_port == 8002:
            release.set()
        self.begin("200 OK", f"Content-Length: {len(body)}")
        self.wfile.write(body)

    def begin(self, status, *fields):
        self.wfile.write("\r\n".join([f"HTTP/1.1 {status}", *fields, "\r\n"]).encode())


servers = [ThreadingHTTPServer(("127.0.0.1", port), Handler) for port in (8001, 8002, 8003)]
for server in servers:
    threading.Thread(target=server.serve_forever).start()
print("listening", flush=True)
