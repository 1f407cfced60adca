"""Prints all that a container can know of each file below the working directory."""

import hashlib
import os
import stat

first_names = {}


def describe(path):
    own = os.lstat(path)
    names = sorted(os.listxattr(path, follow_symlinks=False))
    xattrs = {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
    facts = [path, oct(own.st_mode), own.st_uid, own.st_gid, own.st_mtime_ns, own.st_rdev, xattrs]
    # A directory's size and links are those of the file system that it is on.
    if not stat.S_ISDIR(own.st_mode):
        facts += [own.st_size, own.st_nlink, first_names.setdefault((own.st_dev, own.st_ino), path)]
    if stat.S_ISLNK(own.st_mode):
        facts.append(os.readlink(path))
    if stat.S_ISREG(own.st_mode):
        with open(path, "rb") as file:
            facts.append(hashlib.file_digest(file, "sha256").hexdigest())
    print(ascii(facts))
    for name in sorted(os.listdir(path)) if stat.S_ISDIR(own.st_mode) else []:
        describe(f"{path}/{name}")


for name in sorted(os.listdir()):
    describe(name)
