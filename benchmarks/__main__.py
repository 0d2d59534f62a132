import argparse
import importlib
import os
import subprocess
import sys

BENCHMARKS = {
    "peers": "peers.table",
    "mlp": "loops",
    "python_dataset": "loops",
    "transformer": "loops",
    "long_run": "loops",
    "save": "saving",
    "resume": "saving",
    "save_memory": "saving",
    "first_batch": "startup",
    "imports": "startup",
    "data": "data.race",
    "replicas": "ranks",
    "shard_memory": "ranks",
    "scale": "scale",
    "kills": "kills",
    "stored_save": "stored",
    "stored_kills": "stored",
    "geometry": "geometry",
    "gpu": "gpu.race",
    "burgers": "burgers",
}
ON_REQUEST = ("gpu", "burgers")
USUAL = [name for name in BENCHMARKS if name not in (*ON_REQUEST, "mlp")]  # `peers` runs `mlp`.


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "names",
        nargs="*",
        help=f"any of {', '.join(BENCHMARKS)}; by default all but {' and '.join(ON_REQUEST)}",
    )
    parser.add_argument("--device", help="by default cuda for gpu, and cpu for the others")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender gets")
    parser.add_argument("--gigabytes", type=float, default=0.4, help="the state in save_memory")
    parser.add_argument("--steps", type=int, default=10**6, help="the length of long_run")
    parser.add_argument("--kills", type=int, help="by default 1000 in kills, 200 in stored_kills")
    parser.add_argument(
        "--only", help="some works or contenders of gpu, such as pinn,onward, or layouts of scale"
    )
    parser.add_argument("--ranks", default="2,4,8,16", help="the numbers of ranks in scale")
    parser.add_argument("--seeds", default="0,1,2", help="the seeds in burgers")
    parser.add_argument(
        "--stop-early", action="store_true", help="in burgers, stop Onward once it has every error"
    )
    parser.add_argument("--iterations", type=int, help="cut burgers this short, to try it out")
    options = parser.parse_args()
    for key in ("rounds", "steps", "kills"):
        if (count := getattr(options, key)) is not None and count < 1:
            parser.error(f"--{key} must be at least 1")
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    if len(options.names) == 1:
        (name,) = options.names
        options.device = options.device or ("cuda" if name == "gpu" else "cpu")
        print(f"## {name}", flush=True)
        getattr(importlib.import_module(f"benchmarks.{BENCHMARKS[name]}"), name)(options)
        return
    flags = [
        f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}")
        for key, value in vars(options).items()
        if value and key != "names"
    ]
    for name in options.names or USUAL:  # each in a fresh process, with a fresh heap
        subprocess.run([sys.executable, "-m", "benchmarks", name, *flags], check=True)


if __name__ == "__main__":
    os.environ["DO_NOT_TRACK"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_OFFLINE"], os.environ["ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY"] = "1", "false"
    main()
