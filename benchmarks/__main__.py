"""Lists the benchmarks by the question that they answer, or runs one of them."""

import ast
import importlib
import sys
from pathlib import Path

USAGE = """\
usage: python -m benchmarks NAME [ARGUMENTS]

`python -m benchmarks NAME --help` shows a benchmark's arguments. A run rewrites its files in
benchmarks/results. Numbered tables and figures are those of the paper."""


def find_scripts() -> dict[str, Path]:
    """Returns each benchmark's file by its name, in order of the sub-packages."""
    paths = sorted(Path(__file__).parent.glob("*/[!_]*.py"))
    return {path.stem: path for path in paths if path.parent.name not in ("shared", "work")}


def summary(path: Path) -> str:
    """Reads the first line of a module's docstring. Importing the module would load TensorFlow."""
    docstring = ast.get_docstring(ast.parse(path.read_text("utf-8"))) or ""
    return docstring.partition("\n")[0]


def listing(scripts: dict[str, Path]) -> str:
    lines, width = [USAGE], max(map(len, scripts)) + 2
    for package in dict.fromkeys(path.parent for path in scripts.values()):
        lines += ["", summary(package / "__init__.py")]
        for name, path in scripts.items():
            if path.parent == package:
                lines.append(f"  {name:<{width}}{summary(path)}")
    return "\n".join(lines)


def main() -> None:
    scripts = find_scripts()
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(listing(scripts))
    elif name in scripts:
        sys.argv = [f"python -m benchmarks {name}", *arguments]
        importlib.import_module(f"benchmarks.{scripts[name].parent.name}.{name}").main()
    else:
        sys.exit(f"There is no benchmark named {name!r}. Choose one of: {', '.join(scripts)}.")


if __name__ == "__main__":
    main()
