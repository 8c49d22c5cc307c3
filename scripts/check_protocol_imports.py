"""Checks that src/protocol stays free of I/O, and that its files import each other in no circle."""

import graphlib
import re
import sys
from pathlib import Path

PROTOCOL = Path(__file__).resolve().parent.parent / "src" / "protocol"

# The protocol may hold and copy memory and fire a signal, and must leave the rest of the machine to its transport.
FORBIDDEN = re.compile(
    r"\b(Instant|SystemTime|SystemTransport|libc|nix|rustix)\b"
    r"|std::(fs|io|net|os|thread)\b"
    r"|crate::(api|progress|settings)\b"
    r"|crate::sys::(?!buffer|span|signal|staging)\w+"
)


def code_of(file: Path) -> str:
    """Returns the file without its comments and its tests."""
    return re.sub(r"//.*", "", file.read_text()).split("#[cfg(all(test")[0].split("#[cfg(test)]")[0]


def expand(tree: str) -> list[str]:
    """Turns `a::{b, c::{d, e}}` into one path for each name."""
    group = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if group is None:
        return [path.split()[0] for path in tree.split(",") if path.strip()]
    paths = ",".join(group[1] + item.strip() for item in group[2].split(",") if item.strip())
    return expand(tree[: group.start()] + paths + tree[group.end() :])


def file_named_by(path: str, importer: Path) -> Path | None:
    """Returns the protocol's file that a path leads into, if it leads into one."""
    if path.startswith("crate::protocol::"):
        place, names = PROTOCOL, path.split("::")[2:]
    elif path.startswith("super::"):
        place, names = importer.parent, path.split("::")[1:]
    else:
        return None
    for name in names:
        if (place / f"{name}.rs").exists():
            return place / f"{name}.rs"
        if not (place / name).is_dir():
            break
        place /= name
    return place / "mod.rs"


def imports_of(file: Path) -> set[Path]:
    code = code_of(file)
    paths = [path for tree in re.findall(r"\buse ([^;]+);", code) for path in expand(tree)]
    # A folder that is imported whole is used by the names of its files.
    folders = [path for path in paths if (found := file_named_by(path, file)) and found.name == "mod.rs"]
    for folder in folders:
        paths.remove(folder)
        inner_names = re.findall(rf"\b{folder.rpartition('::')[2]}::(\w+)", code)
        paths += [f"{folder}::{name}" for name in inner_names] or [folder]
    paths += re.findall(r"\b(?:crate::protocol|super)(?:::\w+)+(?!::|\w)", re.sub(r"\buse [^;]+;", "", code))
    return {found for path in paths if (found := file_named_by(path, file))} - {file}


def main() -> None:
    files = [file for file in sorted(PROTOCOL.rglob("*.rs")) if file.name != "tests.rs"]
    problems = [f"{file} uses {use[0]}" for file in files for use in FORBIDDEN.finditer(code_of(file))]
    graph = {file: imports_of(file) for file in files if file.name != "mod.rs"}
    # A mod.rs names all the files below it, so importing from one would hide a circle.
    for file, imports in graph.items():
        problems += [f"{file} imports through {other}" for other in imports if other.name == "mod.rs"]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        circle = " <- ".join(str(file.relative_to(PROTOCOL)) for file in error.args[1])
        problems.append(f"these files of src/protocol import each other in a circle: {circle}")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
