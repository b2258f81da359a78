"""Random damage to the bytes of a file."""


def mutated(rng, data, start, stop):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(start, stop - 4)
        new = rng.choice([rng.randbytes(1), b"\xff" * 4, b"\0", b"\x1c" * 4, bytes([data[at] ^ 1])])
        data[at : at + len(new)] = new
    return bytes(data)
