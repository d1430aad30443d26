"""What too many threads, or a busy neighbour, cost. Run it on an idle machine.

python bench/contention.py smol.gguf
"""

import subprocess
import sys
from statistics import median

from compare import ours

from qcandle.base import system


def rates(model: str, threads: int, neighbours: int) -> list[float]:
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(neighbours)]
    try:
        work = (["-p", 256, "-n", 0], ["-p", 0, "-n", 64])
        return [ours([model, *flags, "-t", threads, "-r", 2])["tokens_per_second"] for flags in work]
    finally:
        for process in busy:
            process.kill()


def main(model: str) -> None:
    cores = system.default_threads()
    cases = [(cores, 0), (4 * cores, 0), (cores, cores // 2), (cores, cores)]
    rounds = [[rates(model, *case) for case in cases] for _ in range(3)]
    print("| Threads | Busy neighbours | Fair share | Prefill | Decode |\n|---|---|---|---|---|")
    for index, (threads, neighbours) in enumerate(cases[1:], 1):
        prefill, decode = (median(run[index][test] / run[0][test] for run in rounds) for test in range(2))
        print(f"| {threads} | {neighbours} | {threads / (threads + neighbours):.2f} | {prefill:.2f} | {decode:.2f} |")


if __name__ == "__main__":
    main(sys.argv[1])
