"""Run the benchmarks behind the manual's tables, and write what they print into its pages.

A table stands in its page between these two lines, of which the first gives its name and its command:

    <!-- table NAME: SCRIPT.py OPTIONS -->
    <!-- end -->

Each table is written as soon as its benchmark ends, so an interruption loses only the one that is running.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from llvmlite.binding import get_host_cpu_name

HERE = Path(__file__).resolve().parent
TABLE = re.compile(r"^(<!-- table (?P<name>\S+): (?P<command>[^\n]+) -->\n).*?^(?=<!-- end -->)", re.M | re.S)
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
# The other benchmarks take --small.
SMALL_OPTIONS = {
    "accuracy.py": "--scale 0.001",
    "feature_pairs.py": "--paths 64 --trades 1 --years 1",
    "model_accuracy.py": "--scale 0.005",
    "scenarios.py": "--scale 0.001",
}


def small_options(script):
    return SMALL_OPTIONS.get(script, "--small").split()


def processor():
    """Return the processor's name, with LLVM's name for its design, which a virtual machine does not hide."""
    details = Path("/proc/cpuinfo")
    named = details.exists() and re.search(r"model name\s*: (.+)", details.read_text())
    return f"{named[1] if named else platform.machine()} ({get_host_cpu_name()})"


def output_of(command, small):
    script, *options = command.split()
    line = [sys.executable, HERE / script, *options, *(small_options(script) if small else [])]
    return subprocess.check_output(line, env=os.environ | ONE_THREAD, encoding="utf-8")


def write_table(page, name, output):
    """Replace one table of a page. Output that is not a Markdown table is shown as it was printed."""
    output = output.strip("\n")
    body = output if output.startswith("|") else f"```text\n{output}\n```"

    def replaced(table):
        stamp = f"*`{table['command']}`: simcal {version('simcal')} on {processor()}.*"
        return f"{table[1]}\n{body}\n\n{stamp}\n\n" if table["name"] == name else table[0]

    draft = page.with_suffix(".draft")
    draft.write_text(TABLE.sub(replaced, page.read_text("utf-8")), "utf-8")
    draft.replace(page)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="tables, or whole pages")
    parser.add_argument("--small", action="store_true", help="try each at a small size, and change no page")
    parser.add_argument("--output", type=Path, help="what the one table's command printed on this machine")
    parser.add_argument("--docs", type=Path, default=HERE.parents[1] / "docs", help="the folder of pages")
    options = parser.parse_args()
    tables = [
        (page, table["name"], table["command"])
        for page in sorted(options.docs.glob("*.md"))
        for table in TABLE.finditer(page.read_text("utf-8"))
    ]
    known = dict.fromkeys(word for page, name, _ in tables for word in (page.stem, name))
    if unknown := [name for name in options.only if name not in known]:
        parser.error(f"there is no table or page {unknown[0]}. Choose from: {' '.join(known)}")
    chosen = [each for each in tables if not options.only or {each[0].stem, each[1]} & set(options.only)]
    if options.output and len(chosen) != 1:
        parser.error("--output needs --only with the name of one table")

    failed = []
    for page, name, command in chosen:
        print(f"{name}: {command}", flush=True)
        start = time.perf_counter()
        try:
            output = (
                options.output.read_text("utf-8") if options.output else output_of(command, options.small)
            )
        except subprocess.CalledProcessError:
            failed.append(name)
            continue
        print(f"{output}That took {time.perf_counter() - start:.0f} s.\n", flush=True)
        if not options.small:
            write_table(page, name, output)
    if failed:
        sys.exit(f"These tables failed, and keep their old figures: {' '.join(failed)}")


if __name__ == "__main__":
    main()
