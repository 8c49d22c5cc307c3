"""Prints the licence of every vendored crate, and the notices that must travel with the binaries.

Fails if a linked crate's licence is one that the spec file and debian/copyright do not declare.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

REPO = Path(__file__).resolve().parent.parent
DECLARED = {"ISC", "MIT", "Zlib", "Apache-2.0 WITH LLVM-exception"}
NOTICE = re.compile(r"licen[cs]e|copying|copyright|notice|unlicense", re.IGNORECASE)
# What a crate's manifest does not tell: C sources under other terms.
BUNDLED = {"rdma-mummy-sys": "rdma-core-mummy/ is GPL-2.0-only, its headers GPL-2.0-only OR Linux-OpenIB"}
RULE = "=" * 79


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], cwd=REPO, text=True)


def linked_crates() -> set[str]:
    tree = cargo("tree", "--edges", "normal,no-proc-macro", "--prefix", "none")
    return {" ".join(line.split()[:2]) for line in tree.splitlines()}


def is_declared(expression: str) -> bool:
    choices = {choice.strip() for choice in re.split(r" OR |/", expression)}
    return " AND " not in expression and not DECLARED.isdisjoint(choices)


def main() -> None:
    packages = json.loads(cargo("metadata", "--format-version", "1"))["packages"]
    linked = linked_crates()
    holders: defaultdict[str, list[str]] = defaultdict(list)
    print(
        "The vendored crates. A * marks those that are linked into the binaries, as is\n"
        "Rust's standard library (MIT OR Apache-2.0). Their notices follow the list.\n"
    )
    for package in filter(lambda package: package["source"], packages):
        crate, terms = f"{package['name']} v{package['version']}", package["license"] or "not stated"
        print(f"{'*' if crate in linked else ' '} {crate:36} {terms}")
        if package["name"] in BUNDLED:
            print(f"    {BUNDLED[package['name']]}")
        if crate not in linked:
            continue
        if not is_declared(terms):
            sys.exit(f"{crate} is under {terms}: declare that in rsfab.spec, debian/copyright and {__file__}")
        for file in sorted(Path(package["manifest_path"]).parent.iterdir()):
            if file.is_file() and NOTICE.match(file.name):
                holders[file.read_text(encoding="utf-8").strip()].append(f"{crate}: {file.name}")
    for text, files in holders.items():
        print("", RULE, *files, RULE, text, sep="\n")


if __name__ == "__main__":
    main()
