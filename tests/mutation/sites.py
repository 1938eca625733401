"""Copies kernels/cuda to a folder, with a switch at each place that a mutant changes.

Usage: sites.py KERNELS FOLDER. The sources are read as clang-format lays them out, with a space on
both sides of a binary operator and of nothing else.
"""

import json
import re
import sys
from pathlib import Path

DEVICE_CODE = re.compile(r"__device__|__global__|^\s*(static )?constexpr [^=]*\) (const )?\{")
AT_COMPILE_TIME = re.compile(r"static_assert|if constexpr|constexpr [\w:]+ \w+ =|__launch_bounds__")
CONSTANT = r"(?:k[A-Z]\w*|\d+|[-+*/ ])+"
FIXED_LOOP = re.compile(rf"for \(\w+ \w+ = {CONSTANT}; \w+ [<>]=? {CONSTANT};")
# Sort keys are integers too, but bound nothing.
COMPARES_KEYS = re.compile(r"order_key|cut\.key|keys\[|a > b \? a : b")
SITE = re.compile(
    r"(?P<barrier>__sync(?:threads|warp)\(\);)|(?P<wait>(?<=\s)wait_for_copies\((?!int))"
    r"|(?P<bound> [<>]=?(?= |$))|(?P<clamp>(?<![:\w])min\()|(?P<product> \*(?= ))"
)


def device_lines(lines):
    """Whether each line is in a function that kernels run."""
    inside, depth = False, 0
    for line in lines:
        code = line.partition("//")[0]
        inside = inside or bool(DEVICE_CODE.search(code))
        yield inside
        if inside:
            depth += code.count("{") - code.count("}")
            inside = depth > 0 or not code.rstrip().endswith(("}", ";"))


def with_switches(line, place, mutants, has_int64):
    code, slashes, comment = line.partition("//")
    narrowed = None

    def add(kind, *changes):
        known = {"code": code.strip(), "kind": kind, **place}
        mutants.extend(known | {"change": change} for change in changes)
        return len(mutants) - len(changes)

    def switch(match):
        nonlocal narrowed
        text = match[0]
        if match["barrier"]:
            number = add("barrier", "dropped")
            return f"if (!mutant::choose<{number}>(false, true)) {text}"
        if match["wait"]:
            return f"{text}mutant::choose<{add('barrier', 'one group fewer')}>(0, 1) + "
        if match["product"]:
            if not has_int64:
                return text
            narrowed = add("index", "in 32 bits") if narrowed is None else narrowed
            return f" * mutant::at<{narrowed}> *"
        if match["bound"] and (COMPARES_KEYS.search(code) or FIXED_LOOP.search(code)):
            return text
        left = re.search(r"[\w.\[\]]*(\(\)|\))?$", code[: match.start()])[0]
        name = f"{left}{text}" if match["bound"] else "min"
        if count := len(re.findall(re.escape(text), code[: match.start()])):
            name += f" #{count + 1}"
        number = add("bound", f"{name} +1", f"{name} -1")
        return f"mutant::min<{number}>(" if match["clamp"] else f"{text} mutant::at<{number}>{text}"

    return SITE.sub(switch, code) + slashes + comment


def main(kernels, folder):
    mutants = []
    copy = folder / "kernels" / "cuda"
    copy.mkdir(parents=True, exist_ok=True)
    for source in sorted([*kernels.glob("*.cu*"), *kernels.glob("*.hpp")]):
        text = source.read_text(encoding="utf-8")
        lines = text.splitlines()
        for index, on_device in enumerate(device_lines(list(lines))):
            # The emulator has twins of the instructions.
            if on_device and not AT_COMPILE_TIME.search(lines[index]) and source.name != "ptx.cuh":
                place = {"file": source.name, "line": index + 1}
                lines[index] = with_switches(lines[index], place, mutants, "int64_t" in text)
        (copy / source.name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    (folder / "mutants.json").write_text(json.dumps(mutants), encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
