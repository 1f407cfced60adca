"""An agent that holds a conversation in memory, and runs the tools that its model asks for.

Its arguments are the size of its heap in MiB, and a seed. It answers each line of stdin:

run COMMAND   with the shell command's exit status and output
ping          with "pong"
finish        with a checksum of the whole conversation, if that is still what was added
"""

import json
import random
import subprocess
import sys
import zlib

WORDS = """account batch buffer cache client codec config cursor driver event export filter format
graph handler index job layout ledger limit metric model order parser policy queue record report
route schema session socket store stream table task token user view worker""".split()
# What a message takes beside its text: a dictionary, an id and their headers.
OVERHEAD = 320
# How many of the latest messages a request to the model holds.
WINDOW = 100


class Conversation:
    def __init__(self) -> None:
        self.messages: list[dict[str, str]] = []
        self.checksum = 0

    def add(self, role: str, text: str) -> None:
        self.checksum = zlib.crc32(text.encode(), self.checksum)
        self.messages.append({"role": role, "id": f"{self.checksum:08x}", "content": text})

    def fill(self, size: int, seed: int) -> None:
        """Adds text like source code, which no agent with another seed has."""
        chance = random.Random(seed)
        line = "    {}_{} = {}_{}({}_{}, {})\n".format
        lines = [line(*chance.choices(WORDS, k=6), chance.getrandbits(32)) for _ in range(4096)]
        while size > 0:
            text = "".join(chance.choices(lines, k=chance.randrange(4, 80)))
            self.add("tool", text)
            size -= len(text) + OVERHEAD

    def run(self, command: str) -> str:
        done = subprocess.run(
            command, shell=True, check=False, stdin=subprocess.DEVNULL, capture_output=True
        )
        answer = " ".join([str(done.returncode), *(done.stdout + done.stderr).decode().split()])
        self.add("assistant", command)
        self.add("tool", answer)
        self.request = json.dumps(self.messages[-WINDOW:])
        return answer

    def verify(self) -> str:
        checksum = 0
        for message in self.messages:
            checksum = zlib.crc32(message["content"].encode(), checksum)
        return f"intact {checksum:08x}" if checksum == self.checksum else "changed"


def main() -> None:
    conversation = Conversation()
    conversation.fill(int(sys.argv[1]) << 20, int(sys.argv[2]))
    print("ready", flush=True)
    for line in sys.stdin:
        match line.strip().split(" ", 1):
            case ["run", command]:
                print(conversation.run(command), flush=True)
            case ["ping"]:
                print("pong", flush=True)
            case ["finish"]:
                print(conversation.verify(), flush=True)
            case _:
                sys.exit(f"unknown request {line!r}")


main()
