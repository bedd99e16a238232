"""CPU time and peak memory of reading each kind of corpus, at one size and at ten times that.

A fresh process reads each corpus twice, as `score` does. Its other work is alike for all kinds.

    python -m benchmarks.file_kinds
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa

from vllm_gaudi_logprobs.cli import text
from vllm_gaudi_logprobs.cli.score import files
from vllm_gaudi_logprobs.cli.score.corpus import Corpus
from vllm_gaudi_logprobs.cli.score.rows import RowReader

KINDS = [
    "lines.jsonl",
    "list.json",
    "object.json",
    "strings.json",
    "nested.jsonl",
    "a.csv",
    "a.tsv",
]
KINDS += [f"a.csv.{packing}" for packing in ("gz", "bz2", "xz", "zst", "lz4", "zip", "tar.gz")]
KINDS += ["a.feather", "folder"]


def write(path: Path, texts: list[str]) -> None:
    import pandas as pd  # the process that is measured does without it

    rows = [{"id": number, "text": it} for number, it in enumerate(texts)]
    frame, layouts = pd.DataFrame(rows), {"list": rows, "object": {"data": rows}, "strings": texts}
    if path.stem in layouts:
        path.write_text(json.dumps(layouts[path.stem], indent=2))
    elif path.suffix == ".jsonl":
        rows = [{"doc": row} for row in rows] if path.stem == "nested" else rows
        path.write_text("\n".join(map(json.dumps, rows)))
    elif path.suffix == ".feather":
        frame.to_feather(path, chunksize=1000)
    elif path.suffix in (".zst", ".lz4"):
        codec = {".zst": "zstd", ".lz4": "lz4"}[path.suffix]
        path.write_bytes(pa.compress(frame.to_csv().encode(), codec, asbytes=True))
    elif path.suffix:
        quick = {
            ".xz": {"method": "xz", "preset": 0},
            ".gz": {"method": "infer", "compresslevel": 1},
        }
        separator = "\t" if path.suffix == ".tsv" else ","
        frame.to_csv(path, sep=separator, compression=quick.get(path.suffix, "infer"))
    else:
        path.mkdir()
        for number, it in enumerate(texts):
            (path / f"{number}.md").write_text(it, "utf-8")


def read(path: Path) -> dict[str, float]:
    start, field = time.process_time(), "doc.text" if path.stem == "nested" else None
    documents = sum(1 for _ in Corpus(files.find([path], []), RowReader(field)))
    seconds = time.process_time() - start
    # ru_maxrss would start at the parent's size.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024
    return {"documents": documents, "cpu_seconds": round(seconds, 3), "peak_mib": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--documents", type=int, default=2000, help="of 400 words, at first")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        return print(json.dumps(read(options.read)))
    words = text.built_in().split()
    texts = [" ".join(random.choices(words, k=400)) for _ in range(10 * options.documents)]
    for kind in options.kinds:
        runs = []
        for count in (options.documents, len(texts)):
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, kind), texts[:count])
                command = [sys.executable, "-m", "benchmarks.file_kinds", "--read", path]
                runs.append(json.loads(subprocess.check_output(command)))
        figures = {name: [run[name] for run in runs] for name in runs[0]}
        print(json.dumps({"kind": kind, **figures}), flush=True)


if __name__ == "__main__":
    main()
