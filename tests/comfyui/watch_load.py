"""Loads a model and prints the most anonymous memory that it took. It needs a process of its own."""

import json
import sys
import threading

import startup
from peak_memory import status_bytes


def main(base, warm_up, name, lora):
    startup.start_in_this_process(base)
    from graph import load, loras

    from loadquant._torch import _timing

    _timing.SIDES = (256,)
    load(warm_up, format="fp8")
    baseline, samples, done = status_bytes("RssAnon"), [], threading.Event()

    def watch():
        # The kernel's own high-water mark counts file-backed pages too.
        while not done.wait(0.0005):
            samples.append(status_bytes("RssAnon") - baseline)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    model = load(name, format="fp8", loras=loras(lora) if lora else None)
    done.set()
    watcher.join()
    print(json.dumps({"peak": max(samples), "model": model.model_size()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
