"""Starts NVIDIA's runtime library, and prints its answer and then each function whose address it holds."""

import ctypes
import itertools
import struct
import sys
from pathlib import Path


class Place(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("at", ctypes.c_void_p),
    )


print(ctypes.CDLL(sys.argv[1]).cudaGetDeviceCount(ctypes.byref(ctypes.c_int())))
dladdr, place = ctypes.CDLL(None).dladdr, Place()
for before, line in itertools.pairwise(Path("/proc/self/maps").read_text().splitlines()):
    span, rights, _, _, _, *name = line.split()
    if rights.startswith("rw") and "libcudart" in (line if name else before):  # its zeroed data has no name
        start, end = (int(edge, 16) for edge in span.split("-"))
        for (word,) in struct.iter_unpack("Q", ctypes.string_at(start, end - start)):
            if word and dladdr(ctypes.c_void_p(word), ctypes.byref(place)) and place.at == word:
                print(Path(place.file.decode()).name, place.name.decode())
