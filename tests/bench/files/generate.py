"""Writes what the file workloads work on. The same every time; `stage` runs it in the tools image.

/work/project    a git repository: the source tree, and small Python, Rust and Node programs
/work/general    the source tree alone, and a tarball of it
/bench/expected  what the workloads must find, as bash variables
"""

import hashlib
import io
import json
import os
import random
import subprocess
import tarfile
from pathlib import Path

FILES = 2048
REWRITTEN = 256
PACKAGES = 32
MTIME = 1_700_000_000
NEEDLE = "FIXME"
WORDS = """account batch buffer cache client codec config cursor driver event export filter format
graph handler index job layout ledger limit metric model order parser policy queue record report
route schema session socket store stream table task token user view worker""".split()

PROGRAMS = {
    "README.md": "# Shop\n\nBilling in Python, stock in Rust, the storefront in Node.\n",
    ".gitignore": "__pycache__/\nnode_modules/\npackage-lock.json\nCargo.lock\ntarget/\n",
    "billing/__init__.py": "",
    "billing/invoice.py": """\
from dataclasses import dataclass


@dataclass
class Line:
    cents: int
    quantity: int


def invoice_total(lines):
    return sum(line.cents + line.quantity for line in lines)
""",
    "billing/test_invoice.py": """\
import unittest

from billing.invoice import Line, invoice_total


class InvoiceTest(unittest.TestCase):
    def test_empty(self):
        self.assertEqual(invoice_total([]), 0)

    def test_quantities_multiply(self):
        self.assertEqual(invoice_total([Line(250, 4), Line(99, 1)]), 1099)
""",
    "stock/Cargo.toml": '[package]\nname = "stock"\nversion = "0.1.0"\nedition = "2021"\n',
    "stock/src/main.rs": """\
mod shelf;

fn main() {
    println!("{} left", shelf::take(50, 8).unwrap_or(0));
}
""",
    "stock/src/shelf.rs": """\
pub fn take(stock: u32, wanted: u32) -> Option<u32> {
    stock.checked_sub(wanted)
}

#[test]
fn stock_is_never_negative() {
    assert!(take(3, 2) == Some(1) && take(2, 3).is_none());
}
""",
    "web/price.js": "exports.format = (cents) => `$${(cents / 100).toFixed(2)}`;\n",
    "web/price.test.js": """\
const assert = require('node:assert');
const test = require('node:test');
const { format } = require('./price');

test('cents become dollars', () => assert.strictEqual(format(1099), '$10.99'));
""",
}

chance = random.Random(0)


def name():
    return "_".join(chance.sample(WORDS, 2))


def source_text():
    """Most files have a kilobyte or two, and a few have tens."""
    count = min(int(chance.lognormvariate(3, 0.9)) + 1, 1000)
    lines = [f"    {name()} = {name()}({name()}, {chance.randrange(999)})\n" for _ in range(count)]
    if chance.random() < 0.1:
        lines.append(f"    # {NEEDLE}: check the {name()}\n")
    return "".join(lines)


def source_tree():
    """About ten files to a directory, at most five directories deep."""
    directories = [f"src/{word}" for word in WORDS[:8]]
    while len(directories) < FILES // 10:
        directory = f"{chance.choice(directories)}/{chance.choice(WORDS)}"
        if directory.count("/") < 5 and directory not in directories:
            directories.append(directory)
    tree = {}
    while len(tree) < FILES:
        suffix = chance.choice(["py", "py", "js", "js", "rs", "md"])
        tree[f"{chance.choice(directories)}/{name()}.{suffix}"] = source_text()
    return dict(sorted(tree.items()))


def npm_package(package):
    manifest = {"name": package, "version": "1.0.0", "main": "index.js"}
    files = {f"lib/part{n}.js": f"/*\n{source_text()}*/\nmodule.exports = {n};\n" for n in range(5)}
    files["index.js"] = "module.exports = [0, 1, 2, 3, 4].map((n) => require(`./lib/part${n}`));\n"
    files["README.md"] = f"# {package}\n"
    files["package.json"] = json.dumps(manifest)
    return files


def write_files(root, files):
    for path, text in files.items():
        path = root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (MTIME, MTIME))


def write_tarball(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for member, text in files.items():
            entry = tarfile.TarInfo(member)
            entry.size, entry.mtime = len(text), MTIME
            archive.addfile(entry, io.BytesIO(text.encode()))


def write_packages(project, packages):
    for package, files in packages.items():
        tarball = project / f"vendor/{package}.tar"
        write_tarball(tarball, {f"package/{path}": text for path, text in files.items()})
        os.utime(tarball, (MTIME, MTIME))
        subprocess.run(["gzip", "--no-name", tarball], check=True)
    dependencies = {package: f"file:vendor/{package}.tar.gz" for package in packages}
    manifest = {"name": "shop", "version": "1.0.0", "dependencies": dependencies}
    write_files(project, {"package.json": json.dumps(manifest, indent=2)})


def commit(project):
    """Leaves the objects packed, as a clone has them."""
    dates = {f"GIT_{who}_DATE": f"{MTIME} +0000" for who in ["AUTHOR", "COMMITTER"]}
    for words in [
        "init -q -b main --template=",
        "config user.name Bench",
        "config user.email bench@example.invalid",
        # The index must be as valid in a copy or a disk image as it is here.
        "config core.checkStat minimal",
        "config core.trustCtime false",
        "add -A",
        "commit -q -m Start",
        "tag start",
        "gc -q",
    ]:
        subprocess.run(["git", *words.split()], cwd=project, env=os.environ | dates, check=True)


def md5(texts):
    return hashlib.md5("".join(texts).encode()).hexdigest()


def index_line(path, text):
    blob = hashlib.sha1(f"blob {len(text)}\0{text}".encode()).hexdigest()
    return f"100644 {blob} 0\t{path}\n"


def main():
    project, general = Path("/work/project"), Path("/work/general")
    tree = source_tree()
    packages = {f"shop-{word}": npm_package(f"shop-{word}") for word in WORDS[:PACKAGES]}
    rewritten = list(tree)[:: FILES // REWRITTEN]

    write_files(project, tree | PROGRAMS)
    write_packages(project, packages)
    commit(project)
    write_files(general / "tree", tree)
    write_tarball(general / "tree.tar", tree)

    installed = (t for files in packages.values() for p, t in files.items() if p.startswith("lib/"))
    expected = {
        "needle": NEEDLE,
        "files": len(tree),
        "bytes": sum(map(len, tree.values())),
        "tree_md5": md5(tree.values()),
        "index_md5": md5(index_line(path, text) for path, text in tree.items()),
        "matches": sum(NEEDLE in text for text in tree.values()),
        "matches_rewritten": sum(NEEDLE in tree[path] for path in rewritten),
        "rewritten": f"({' '.join(rewritten)})",
        "packages": len(packages),
        "packages_md5": md5(installed),
    }
    write_files(Path("/bench"), {"expected": "".join(f"{k}={v}\n" for k, v in expected.items())})


main()
