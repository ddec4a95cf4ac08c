"""The cost of an encrypted round: wardfed beside NVFlare and Flower's SecAgg+, in one run.

make benchmark
python benchmarks/encryption.py NVFLARE_PYTHON [SIZE ...]
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import deployment
from matplotlib.figure import Figure

SIZES = [100, 100_000, 2_000_000, 11_000_000]
HOSPITALS, CLUSTERS = 6, 2
ROLES = ("hospitals", "local servers", "central server")
PLOT = Path(__file__).parent.parent / "docs" / "images" / "encryption.png"
NVFLARE, SUMS, DEPLOYED, SECAGG = (
    "NVFlare's classes",
    "wardfed's sums",
    "wardfed, deployed",
    "SecAgg+",
)


def peer(python, script, size, hospitals):
    command = [python, deployment.PEERS / script, str(size), str(hospitals)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def cpu(figures):
    return sum(figures["cpu"].values())


def row(size, name, figures):
    seconds = [f"{figures['cpu'][role]:.3f}" if role in figures["cpu"] else "" for role in ROLES]
    memory = " / ".join(
        f"{figures['memory'][r]:.0f}" for r in (*ROLES, "all") if r in figures["memory"]
    )
    error = f"{figures['error']:.0e}" if "error" in figures else ""
    cells = [
        f"{size:,}",
        name,
        *seconds,
        f"{figures['wall']:.3f}",
        f"{figures['bytes']:,.0f}",
        memory,
        error,
    ]
    return f"| {' | '.join(cells)} |"


def plot(results):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    measures = {
        "CPU seconds a round": cpu,
        "bytes on a hospital's link": lambda each: each["bytes"],
    }
    for axes, (label, measure) in zip(figure.subplots(1, 2), measures.items(), strict=True):
        for name in (NVFLARE, DEPLOYED, SUMS, SECAGG):
            axes.loglog(
                list(results), [measure(each[name]) for each in results.values()], "o-", label=name
            )
        axes.set(xlabel="parameters", ylabel=label)
    axes.legend()
    figure.savefig(PLOT, dpi=110)


def main(nvflare_python, *sizes):
    costs = "CPU s: hospitals | local | central | Wall s | Link bytes | Peak MB | Error"
    print(f"| Parameters | System | {costs} |")
    print("| ---: | --- |" + " ---: |" * 7)
    results = {}
    for size in map(int, sizes or SIZES):
        results[size] = {
            NVFLARE: peer(nvflare_python, "nvflare_round.py", size, HOSPITALS),
            SUMS: peer(sys.executable, "wardfed_sums.py", size, HOSPITALS),
            DEPLOYED: deployment.measure(size, HOSPITALS, CLUSTERS, 100 if size <= 10**5 else 5),
            SECAGG: peer(sys.executable, "secagg_round.py", size, HOSPITALS),
        }
        print(*(row(size, *each) for each in results[size].items()), sep="\n", flush=True)
    for size, each in results.items():
        theirs = each[NVFLARE]
        print(
            f"{size:,}: of NVFlare's, sums take 1/{cpu(theirs) / cpu(each[SUMS]):.1f} of the CPU, "
            f"a deployment 1/{cpu(theirs) / cpu(each[DEPLOYED]):.1f}, "
            f"and a link 1/{theirs['bytes'] / each[DEPLOYED]['bytes']:.1f} of the bytes"
        )
    ours = deployment.measure(10**6, 4, 0, 10)["wall"]
    theirs = peer(sys.executable, "secagg_round.py", 10**6, 4)["wall"]
    print(
        f"1,000,000 at 4 hospitals: {ours:.3f} s, {ours / theirs:.2f} of SecAgg+'s {theirs:.3f} s"
    )
    if not sizes:
        plot(results)


if __name__ == "__main__":
    main(*sys.argv[1:])
