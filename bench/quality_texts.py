"""The texts of the quality benchmark. Those that score share no source with those that calibrate or tune.

Prose is WikiText-2 (Merity et al., CC BY-SA) from $QCANDLE_TEST_DATA/text, code is Python's standard library, and
legal text is Debian's /usr/share/common-licenses, which larger models know almost by heart. The manual is that of an
earlier qcandle, written by a language model after these models were trained.
"""

import os
import subprocess
import sysconfig
from pathlib import Path

KINDS = ("prose", "code", "manual", "legal")
REPORTED = KINDS[:3]  # by default
RELEASE = "027695f"
EXCERPT = 2400  # characters: about one chunk of 512 tokens


def _wikitext(part: str) -> str:
    return (Path(os.environ["QCANDLE_TEST_DATA"]) / "text" / f"wikitext2-{part}-head.txt").read_text("utf-8")


def _modules(names: str) -> str:
    return "".join((Path(sysconfig.get_path("stdlib")) / f"{name}.py").read_text("utf-8") for name in names.split())


def _licences(names: str) -> str:
    return "".join((Path("/usr/share/common-licenses") / name).read_text("utf-8") for name in names.split())


def _manual(pages: str) -> str:
    command = ["git", "show", *(f"{RELEASE}:docs/{page}.md" for page in pages.split())]
    return subprocess.run(command, cwd=Path(__file__).parent, check=True, capture_output=True).stdout.decode()


def _excerpts(text: str, count: int) -> str:
    """Evenly spaced, in an order in which the first few are spread out too."""
    starts = [index * len(text) // count for index in sorted(range(count), key=lambda index: f"{index:08b}"[::-1])]
    return "\n".join(text[start : start + min(EXCERPT, len(text) // count)] for start in starts)


def texts() -> dict[str, str]:
    valid = _wikitext("valid")
    first, second = valid[: len(valid) // 2], valid[len(valid) // 2 :]
    mixed = first, _modules("shutil heapq smtplib random"), _licences("MPL-1.1 Artistic")
    return {
        "mixed": "\n".join(_excerpts(text, 8) for text in mixed),  # for the peer's importance matrix
        "tune-prose": _excerpts(second, 8),
        "tune-code": _excerpts(_modules("tarfile calendar queue gettext"), 8),
        "tune-legal": _excerpts(_licences("GFDL-1.3 CC0-1.0"), 8),
        "tune-manual": _excerpts(_manual("cuda models speed quality"), 8),
        "prose": _excerpts(_wikitext("test"), 20),
        "code": _excerpts(_modules("argparse difflib ipaddress threading"), 20),
        "manual": _excerpts(_manual("chat converting design files python server tokenizers"), 16),
        "legal": _excerpts(_licences("GPL-3 Apache-2.0"), 20),
    }
