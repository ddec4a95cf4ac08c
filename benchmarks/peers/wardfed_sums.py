"""wardfed's sealing, adding and opening, with both locks and no network. Prints JSON."""

import json
import sys

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from workload import Clock, error_of, peak_megabytes, weights

from wardfed_client.algorithms.averaging import Averaging
from wardfed_common.crypto import keys, sealed_sum
from wardfed_common.wire_pb2 import TRAIN, Contribution, Sum

CLUSTERS = 2


def measure(size, hospitals):
    lock = X25519PrivateKey.generate()
    shared = keys.hospital_keys(keys.new_shared_key(), lock.public_key().public_bytes_raw())
    for key in shared.bfv.values():
        key.encrypt(np.zeros(1, np.uint64))  # SEAL's one-time set-up
    averaging, notes = Averaging([size]), {"scales": np.array([1])}  # where the scale settles
    total, parts, clock = Sum(), [], Clock()
    for hospital in range(hospitals):
        candidate = weights(hospital, size)
        with clock("hospitals"):
            values = averaging.seal(candidate, 1 / hospitals, np.zeros(2), notes)
            layout, source = (
                sealed_sum.layout_of(values, TRAIN),
                Contribution(hospital=f"h{hospital}"),
            )
            described, chunks = sealed_sum.seal(values, shared, b"run", layout, source)
            parts.append(list(chunks))
        total.MergeFrom(described)
    with clock("local servers"):
        sums = [list(sealed_sum.add(parts[at::CLUSTERS], layout)) for at in range(CLUSTERS)]
    with clock("central server"):
        down = list(sealed_sum.unlock(sums, total, lock))
    for _ in range(hospitals):
        with clock("hospitals"):
            opened = sealed_sum.open_total(total, down, shared, b"run")
            mean = averaging.open(opened, notes, all_fresh=True).progress.centre
    link, memory = sum(map(len, parts[0] + down)), {"all": peak_megabytes()}
    figures = {"cpu": clock.cpu, "wall": clock.wall, "bytes": link, "memory": memory}
    return figures | {"error": error_of(mean, hospitals)}


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
