"""Types at a real shell, on a real terminal, and prints "done" if the sandbox acts as a job does."""

import os
import pty
import re
import select
import sys
import termios
import time

pid, terminal = pty.fork()
if pid == 0:
    os.execvpe("bash", ["bash", "--norc", "--noediting"], os.environ | {"PS1": "ready> "})
screen = ""


def expect(pattern):
    global screen
    deadline = time.monotonic() + 120
    while not (found := re.search(pattern, screen, re.DOTALL)):
        if not select.select([terminal], [], [], max(0, deadline - time.monotonic()))[0]:
            sys.exit(f"wanted {pattern!r}, but the screen has {screen!r}")
        screen += os.read(terminal, 4096).decode()
    screen = screen[found.end() :]


def press(keys, answer):
    os.write(terminal, keys.encode())
    expect(answer)


with open("job.py", "w") as script:
    script.write("""import os, signal, sys
def size(*_): os.write(1, b"size %d %d\\n" % os.get_terminal_size())
signal.signal(signal.SIGWINCH, size)
signal.signal(signal.SIGINT, signal.SIG_DFL)
print("ttys", *map(os.isatty, range(3)), flush=True)
size()
for line in sys.stdin: print("got", line.upper(), flush=True)
""")
sandbox = "pvisor sandbox --isolation $I --"
termios.tcsetwinsize(terminal, (30, 90))
expect("ready> ")
cooked = termios.tcgetattr(terminal)

press(f"{sandbox} python3 job.py 2>../err\n", "ttys True True False\r\nsize 90 30\r\n")
termios.tcsetwinsize(terminal, (40, 100))
expect("size 100 40")
press("one\r", "got ONE")
press("\x1a", "Stopped.*ready> ")
press("echo $((6 * 7))\n", "42\r\nready> ")
termios.tcsetwinsize(terminal, (50, 110))
press("fg\n", "size 110 50")
press("two\r", "got TWO")
press("\x03", "ready> ")
press("echo status $?\n", "status 130.*ready> ")
assert termios.tcgetattr(terminal) == cooked

# Without a terminal of its own, the job gets the signals of the shell's.
press(f"{sandbox} bash -c 'echo $((1 + 1)); sleep 1000; echo on' </dev/null\n", "\n2\r\n")
press("\x1a", "Stopped.*ready> ")
press("kill %1; fg; echo status $?\n", "status 143")
print("done")
