"""Keeps copyleft out of the binaries, and gathers the notices that must travel with them."""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

# The terms under which rsfab.spec and debian/copyright say that crates are linked.
DECLARED = {"BSD-3-Clause", "ISC", "MIT", "Zlib", "Apache-2.0 WITH LLVM-exception"}
# Build scripts and macros leave none of their own code in the binaries, so they may have these too.
PERMISSIVE = DECLARED | {"Apache-2.0", "BSD-2-Clause", "Unicode-3.0"}
COPYLEFT_ID = re.compile(r"\b([AL]?GPL|MPL|EPL|EUPL|CDDL|OSL|SSPL)-\d")
# In lower case. One pattern for each, since Python finds a fixed first word much faster.
COPYLEFT_TITLES = [
    re.compile(title.replace(" ", r"\W+") + r"\W+licen[cs]e")
    for title in (
        "general public",
        "mozilla public",
        "eclipse public",
        "union public",
        "development and distribution",
    )
]
SPDX_TAG = re.compile(r"SPDX-License-Identifier:([\w .+()-]+)")
NOTICE = re.compile(r"licen[cs]e|copying|copyright|notice", re.IGNORECASE)
RULE = "=" * 79


@dataclass(frozen=True, order=True)
class Crate:
    name: str
    version: str
    terms: str
    folder: Path
    is_ours: bool


def cargo(tree: Path, *arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], cwd=tree, text=True)


def crates(tree: Path, edges: str) -> list[Crate]:
    """Those that the binaries reach by such edges, on every processor that rsfab can be built for."""
    targets = [f"{processor}-unknown-linux-gnu" for processor in ("x86_64", "aarch64")]
    listing = cargo(tree, "tree", "--edges", edges, "--prefix", "none", *(f"--target={t}" for t in targets))
    reached = {tuple(line.split()[:2]) for line in listing.splitlines()}
    metadata = cargo(tree, "metadata", "--format-version=1", *(f"--filter-platform={t}" for t in targets))
    workspace = json.loads(metadata)
    return sorted(
        Crate(
            package["name"],
            package["version"],
            package["license"] or "no stated terms",
            Path(package["manifest_path"]).parent,
            package["id"] in workspace["workspace_members"],
        )
        for package in workspace["packages"]
        if (package["name"], f"v{package['version']}") in reached
    )


def linked_crates(tree: Path) -> list[Crate]:
    return crates(tree, "normal,no-proc-macro")


def can_be_met(expression: str, accepted: set[str]) -> bool:
    """Whether an SPDX expression can be satisfied with the accepted terms alone. Old crates write / for OR."""
    if group := re.search(r"\(([^()]*)\)", expression):
        verdict = min(accepted) if can_be_met(group[1], accepted) else "refused"
        return can_be_met(expression.replace(group[0], verdict), accepted)
    choices = re.split(r" OR | or |/", expression)
    return any(all(part.strip() in accepted for part in choice.split(" AND ")) for choice in choices)


def sources(crate: Crate) -> Iterator[Path]:
    """Of our own crates, not what git ignores."""
    paths: Iterable[Path] = crate.folder.rglob("*")
    if crate.is_ours:
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        listing = subprocess.check_output(command, cwd=crate.folder, text=True)
        paths = (crate.folder / name for name in listing.split("\0"))
    return (path for path in paths if path.is_file())


def is_copyleft(text: str) -> bool:
    """A file that offers a choice must say so in an SPDX tag, since prose cannot be judged here."""
    tags = [tag.strip(" -") for tag in SPDX_TAG.findall(text)]
    if copyleft := [tag for tag in tags if COPYLEFT_ID.search(tag)]:
        return not all(can_be_met(tag, PERMISSIVE) for tag in copyleft)
    lowered = text.lower()
    return any(title.search(lowered) for title in COPYLEFT_TITLES)


def faults(tree: Path) -> Iterator[str]:
    linked = linked_crates(tree)
    for crate in crates(tree, "normal,build"):
        if not can_be_met(crate.terms, PERMISSIVE):
            yield f"{crate.name} {crate.version} is under {crate.terms}, which is not known to be permissive"
        elif crate in linked and not can_be_met(crate.terms, DECLARED):
            yield f"{crate.name} is under {crate.terms}: declare that in rsfab.spec, debian/copyright and here"
        # A manifest does not speak for the C sources beside it.
        for file in sorted(sources(crate)):
            if is_copyleft(file.read_text(encoding="utf-8", errors="replace")):
                yield f"{crate.name} {crate.version} bundles copyleft source: {file.relative_to(crate.folder)}"


def notice_files(crate: Crate) -> list[Path]:
    """Where a crate offers MIT among other licences, that is the one taken."""
    files = sorted(file for file in crate.folder.iterdir() if file.is_file() and NOTICE.match(file.name))
    if can_be_met(crate.terms, {"MIT"}) and any("MIT" in file.name.upper() for file in files):
        return [file for file in files if not re.search("APACHE|BSD", file.name, re.IGNORECASE)]
    return files


def print_notices(tree: Path) -> None:
    """Without versions, so that the text changes only when the terms do."""
    foreign = [crate for crate in linked_crates(tree) if not crate.is_ours]
    print(
        "rsfab's binaries hold the crates below, and Rust's standard library, which is\n"
        "Copyright (c) The Rust Project Contributors, under MIT OR Apache-2.0. Where a\n"
        "crate offers the MIT licence, it is used under that. Their notices follow.\n"
    )
    print(*sorted({f"{crate.name:24} {crate.terms}" for crate in foreign}), sep="\n")
    holders: defaultdict[str, set[str]] = defaultdict(set)
    for crate in foreign:
        for file in notice_files(crate):
            holders[file.read_text(encoding="utf-8").strip()].add(f"{crate.name}: {file.name}")
    for text, files in holders.items():
        print("", RULE, *sorted(files), RULE, text, sep="\n")
    notice = (tree / "src/sys/verbs/abi.rs").read_text(encoding="utf-8").split("\n\n")[0]
    print("", RULE, "rdma-core: the types and constants of infiniband/verbs.h", RULE, sep="\n")
    print(re.sub(r"(?m)^// ?", "", notice))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "notices"], help="notices prints CRATE-LICENSES")
    parser.add_argument("tree", nargs="?", type=Path, default=Path(__file__).resolve().parent.parent)
    arguments = parser.parse_args()
    if arguments.action == "notices":
        print_notices(arguments.tree)
    elif found := list(faults(arguments.tree)):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
