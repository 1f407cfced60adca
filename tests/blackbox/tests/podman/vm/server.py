"""A server with data in memory, an open SQLite transaction and a build that runs over and over.

GET /visit   adds a row; answers with the data's hash, the visits and the rows
GET /builds  answers with the number of builds that have ended
GET /finish  ends the builds and commits; answers with the distinct outcomes of the builds
"""

import hashlib
import os
import sqlite3
import subprocess
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer

PARTS = range(1, 5)

data = os.urandom(8 << 20)
visits = []
outcomes = []
finishing = threading.Event()
database = sqlite3.connect("/w/visits.db", isolation_level=None)


def build():
    project = Path("/project")
    project.mkdir()
    for n in PARTS:
        (project / f"part{n}.c").write_text(f"int part{n}(void) {{ return {n}; }}\n")
    declarations = "".join(f"int part{n}(void);\n" for n in PARTS)
    total = " + ".join(f"part{n}()" for n in PARTS)
    main = f'#include <stdio.h>\n{declarations}int main(void) {{ printf("%d", {total}); }}\n'
    (project / "main.c").write_text(main)
    (project / "Makefile").write_text("main: " + " ".join(f"part{n}.o" for n in PARTS) + "\n")
    while not finishing.is_set():
        command = "make -sB -j2 CC=gcc 2>&1 && ./main"
        outcomes.append(subprocess.getstatusoutput(f"cd {project} && {command}"))


builder = threading.Thread(target=build)


def visit():
    visits.append(len(visits))
    database.execute("INSERT INTO visits VALUES (?)", visits[-1:])
    (rows,) = database.execute("SELECT count(*) FROM visits").fetchone()
    return f"{hashlib.sha256(data).hexdigest()} {len(visits)} {rows}"


def finish():
    finishing.set()
    builder.join()
    database.execute("COMMIT")
    return set(outcomes)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        answer = {"/visit": visit, "/builds": outcomes.__len__, "/finish": finish}[self.path]()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(answer).encode())


database.execute("CREATE TABLE visits (number)")
database.execute("BEGIN IMMEDIATE")
builder.start()
TCPServer(("", 80), Handler).serve_forever()
