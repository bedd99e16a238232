"""What `score --table` adds in CPU time and peak memory, at two sizes of corpus.

    python -m benchmarks.table --documents 5000 50000

Random numbers take the model's place, so it needs no server. Each run has a process of its own.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

from benchmarks.long_document import run


def measure(arguments: list[str]) -> dict[str, float]:
    start = time.process_time()
    peak = run(arguments)
    return {"cpu_seconds": round(time.process_time() - start, 1), "peak_mib": round(peak)}


def write_corpus(path: Path, documents: int) -> None:
    """Each row has 32 tokens, and 2 kB to keep."""
    with path.open("w") as file:
        for number in range(documents):
            row = {
                "input_ids": list(range(32)),
                "page": f"{number:08}" * 256,
                "meta": {"n": number},
            }
            print(json.dumps(row), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--documents", type=int, nargs="+", default=[5000, 50_000])
    for documents in parser.parse_args().documents:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(corpus := Path(folder, "a.jsonl"), documents)
            for table in (None, "t.parquet", "t.jsonl"):
                flags = ["--table", f"{folder}/{table}", "--keep", "page", "--keep", "meta"]
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    figures = pool.apply(measure, [[str(corpus), *(flags if table else [])]])
                print(json.dumps({"documents": documents, "table": table, **figures}), flush=True)


if __name__ == "__main__":
    main()
