"""Clients that speak the socket's protocol without profd's help."""

import json
import socket
import struct
import threading

import msgspec


def frame(message):
    body = msgspec.msgpack.encode(message)
    return struct.pack(">I", len(body)) + body


def exchange(path, data):
    """Send bytes, hang up, and return all that the daemon answered."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))

        def send():
            try:
                connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
            except OSError:
                pass  # the daemon hung up first

        sender = threading.Thread(target=send)
        sender.start()
        answer = b""
        try:
            while more := connection.recv(65536):
                answer += more
        except ConnectionResetError:
            pass
        sender.join()
    return answer


def send_lines(path, messages):
    data = "".join(json.dumps(message) + "\n" for message in messages).encode()
    return [json.loads(line) for line in exchange(path, data).splitlines()]


def unframe(data):
    messages = []
    while data:
        (size,) = struct.unpack_from(">I", data)
        messages.append(msgspec.msgpack.decode(data[4 : 4 + size]))
        data = data[4 + size :]
    return messages
