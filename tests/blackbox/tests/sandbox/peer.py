"""Servers and clients for the tests of a sandbox's network.

peer.py serve ADDRESS...            echo TCP and UDP at each, and print the ports
peer.py serve-at ADDRESS PORT...    the same at given ports
peer.py names LOG NAME=ADDRESS...   be the name server at 127.0.0.1, and log each name asked for
peer.py free-port
peer.py PROBE,HOST,PORT...          print how each probe went; `wait` waits for a line of input
"""

import contextlib
import os
import socket
import struct
import sys
import threading

PATIENCE = 60


def background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def accept_all(listener, serve):
    while True:
        background(serve, listener.accept()[0])


def answer_all(server, answer):
    while True:
        data, client = server.recvfrom(65536)
        server.sendto(answer(data), client)


def echo(connection):
    with connection, contextlib.suppress(ConnectionError):
        while data := connection.recv(65536):
            connection.sendall(data)


def listen(address, port, serve, answer):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    server = socket.socket(family, socket.SOCK_DGRAM)
    server.bind(listener.getsockname())
    background(accept_all, listener, serve)
    background(answer_all, server, answer)
    return listener.getsockname()[1]


def serve_names(log, table):
    def answer(query):
        at, labels = 12, []
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += 1 + query[at]
        name, kind = ".".join(labels), query[at + 2]
        with open(log, "a") as file:
            print(name, file=file)
        records = []
        for own, address in (entry.split("=") for entry in table):
            family, wanted = (socket.AF_INET6, 28) if ":" in address else (socket.AF_INET, 1)
            if (own, wanted) == (name, kind):
                data = socket.inet_pton(family, address)
                records.append(struct.pack(">HHHIH", 0xC00C, kind, 1, 60, len(data)) + data)
        header = query[:2] + struct.pack(">5H", 0x8180, 1, len(records), 0, 0)
        return header + query[12 : at + 5] + b"".join(records)

    def serve(connection):
        with connection:
            reply = answer(connection.recv(65536)[2:])
            connection.sendall(struct.pack(">H", len(reply)) + reply)

    return listen("127.0.0.1", 53, serve, answer)


def connect(kind, host, port):
    family, *_, address = socket.getaddrinfo(host, port, type=kind)[0]
    client = socket.socket(family, kind)
    client.settimeout(PATIENCE)
    client.connect(address)
    return client


def exchange(client):
    client.send(b"hello")
    return client.recv(100) == b"hello"


def bulk(client):
    data = os.urandom(3 << 20)
    background(lambda: (client.sendall(data), client.shutdown(socket.SHUT_WR)))
    return client.makefile("rb").read() == data


def ask_over_tcp(name, server):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    query = struct.pack(">6H", 7, 0x100, 1, 0, 0, 0) + labels + b"\0\0\1\0\1"
    client = connect(socket.SOCK_STREAM, server, 53)
    client.sendall(struct.pack(">H", len(query)) + query)
    reply = client.recv(512)
    return socket.inet_ntoa(reply[-4:]) if reply[9] else "unknown"


def probe(kind, host=None, port=None, held=[]):  # noqa: B006
    if kind == "wait":
        return input()
    if kind == "dig":
        return ask_over_tcp(host, port)
    if kind == "held":
        return "ok" if held[0].recv(1) else "cut"
    client = connect(socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM, host, port)
    if kind == "hold":
        held.append(client)
    return "ok" if (bulk if kind == "bulk" else exchange)(client) else "wrong"


def main(verb, *rest):
    if verb == "free-port":
        return print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])
    if verb == "names":
        print(serve_names(rest[0], rest[1:]), flush=True)
    elif verb.startswith("serve"):
        places = zip(rest[::2], rest[1::2]) if verb == "serve-at" else [(it, 0) for it in rest]
        print(*(listen(address, int(port), echo, bytes) for address, port in places), flush=True)
    else:
        for words in (verb, *rest):
            try:
                outcome = probe(*words.split(","))
            except ConnectionRefusedError:
                outcome = "refused"
            except ConnectionResetError:
                outcome = "cut"
            except socket.gaierror:
                outcome = "unknown"
            print(outcome, flush=True)
        return None
    return threading.Event().wait()


main(*sys.argv[1:])
