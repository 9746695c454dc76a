"""tomotopy's LDA on one thread: for each line of input, prints CPU and wall nanoseconds per token."""

import sys
import time

import numpy as np
import tomotopy


def main(path: str, topics: int, sweeps: int) -> None:
    corpus = np.load(path)
    model = tomotopy.LDAModel(k=topics, alpha=float(corpus["alpha"]), eta=float(corpus["beta"]), seed=1)
    model.optim_interval = 0
    for words in np.split(corpus["words"], corpus["starts"][1:-1]):
        model.add_doc(words.astype(str).tolist())
    model.train(1, workers=1)
    print("ready", flush=True)
    for _ in sys.stdin:
        cpu, wall = time.process_time_ns(), time.perf_counter_ns()
        model.train(sweeps, workers=1)
        work = sweeps * model.num_words
        print((time.process_time_ns() - cpu) / work, (time.perf_counter_ns() - wall) / work, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
