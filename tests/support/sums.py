"""Sealed sums in one process, with real keys."""

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from wardfed_common.crypto import keys, sealed_sum
from wardfed_common.wire_pb2 import TRAIN, Contribution, Sum

RUN = b"run"
LOCK = X25519PrivateKey.generate()
KEYS = keys.hospital_keys(keys.new_shared_key(), LOCK.public_key().public_bytes_raw())


def sealed(values, hospital, round_=1, with_keys=KEYS):
    source = Contribution(hospital=hospital, exchange=round_, round=round_)
    layout = sealed_sum.layout_of(values, TRAIN)
    described, chunks = sealed_sum.seal(values, with_keys, RUN, layout, source)
    return described, list(chunks)


def merged(parts):
    contributions = [each for described, _ in parts for each in described.contributions]
    return Sum(layout=parts[0][0].layout, contributions=contributions)


def relayed(parts):
    return merged(parts), list(sealed_sum.add([chunks for _, chunks in parts], parts[0][0].layout))


def unlocked(parts):
    total = merged(parts)
    return total, list(sealed_sum.unlock([chunks for _, chunks in parts], total, LOCK))


def opened(part, with_keys=KEYS):
    return sealed_sum.open_total(*part, with_keys, RUN)


def summed(all_values):
    return opened(unlocked([sealed(each, f"h{at}") for at, each in enumerate(all_values)]))
