"""Writes the layers of a test image to 0.tar, 1.tar and so on. Its argument names the image."""

import random
import struct
import sys
import tarfile
from tarfile import BLKTYPE, CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

chance = random.Random(1)


def entry(name, content=b"", xattrs=None, **fields):
    info = tarfile.TarInfo(name)
    info.size, info.mtime = len(content), 1_700_000_000 + len(name)
    for field, value in fields.items():
        setattr(info, field, value)
    for key, value in (xattrs or {}).items():
        info.pax_headers[f"SCHILY.xattr.{key}"] = value.decode(errors="surrogateescape")
    return info.tobuf(tarfile.PAX_FORMAT) + content + bytes(-len(content) % 512)


def directory(name, mode=0o755, **fields):
    return entry(name, type=DIRTYPE, mode=mode, **fields)


def text(size):
    words = [chance.randbytes(4).hex().encode() for _ in range(500)]
    return b" ".join(chance.choices(words, k=size // 9))


def everything():
    deep = ["d" * 200] * 8
    capability = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
    yield [
        directory("./"),
        *(directory(name) for name in ["dev", "gone", "opaque", "opaque/sub", "to-file", "many"]),
        directory("tmp", 0o1777),
        directory("changed", 0o700, uid=5, xattrs={"user.old": b"1"}),
        entry("changed/kept", b"kept"),
        entry("empty"),
        entry("text", text(9 << 20)),
        entry("random", chance.randbytes(5 << 20)),
        entry("holes", b"a" + bytes(6 << 20) + b"z"),
        entry("setuid", b"s", mode=0o6755, uid=1000, gid=2000),
        entry("large-ids", b"i", mode=0, uid=3_000_000, gid=4_000_000),
        entry("ping", b"p", xattrs={"security.capability": capability, "user.bin": b"\0\n\xff=\n"}),
        entry("linked", b"one inode", mode=0o600),
        entry("tmp/link", type=LNKTYPE, linkname="linked", mode=0o640, uid=5),
        entry("absolute", type=SYMTYPE, linkname="/etc/" + "t" * 300),
        entry("dangling", type=SYMTYPE, linkname="../../nowhere", uid=7),
        entry("dev/null", type=CHRTYPE, devmajor=1, devminor=3, mode=0o666),
        entry("dev/disk", type=BLKTYPE, devmajor=259, devminor=70000, gid=6),
        entry("dev/pipe", type=FIFOTYPE),
        entry("spaces, é and\na newline", b"n"),
        entry("n" * 255, b"longest name"),
        *(directory("/".join(deep[:depth])) for depth in range(1, 9)),
        entry("/".join([*deep, "file"]), b"deep"),
        *(entry(f"many/{number}", text(chance.randrange(3000))) for number in range(700)),
        *(entry(name, b"old") for name in ["gone/x", "opaque/x", "opaque/sub/x", "to-file/x"]),
        *(entry(name, b"old") for name in ["removed", "replaced", "to-dir", "w" * 255]),
    ]
    yield [
        directory("./"),
        entry(".wh.gone"),
        entry(".wh.removed"),
        entry(".wh." + "w" * 255),
        directory("opaque"),
        entry("opaque/-early", b"before the mark"),
        entry("opaque/.wh..wh..opq"),
        entry("opaque/new", b"new"),
        directory("changed", 0o750, gid=9, xattrs={"user.new": b"2"}),
        entry("replaced", b"new"),
        entry("to-file", b"new"),
        directory("to-dir"),
        directory("many"),
        entry("many/.wh.7"),
    ]
    yield [directory("./"), directory("gone"), entry("gone/y", b"back")]


def absurd():
    info = tarfile.TarInfo("huge")
    info.size = 1 << 50
    return info.tobuf(tarfile.GNU_FORMAT)


IMAGES = {
    "everything": everything,
    "parent": lambda: [[entry("a/../../escaped", b"x")]],
    "symlink": lambda: [[entry("l", type=SYMTYPE, linkname="/etc"), entry("l/passwd", b"x")]],
    "hardlink": lambda: [[entry("h", type=LNKTYPE, linkname="../../etc/passwd")]],
    "absurd": lambda: [[absurd()]],
    "header": lambda: [[entry("n" * (2 << 20))]],
    "terminal": lambda: [[entry("\x1b[2J/../../x")]],
    "noise": lambda: [[chance.randbytes(5120)]],
}

for number, layer in enumerate(IMAGES[sys.argv[1]]()):
    with open(f"{number}.tar", "wb") as out:
        out.write(b"".join(layer) + bytes(1024))
