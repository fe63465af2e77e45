"""Writes out the files that a script has left open, as Python would on freeing them.

A forked attempt never frees what its template held, and so neither what that leads to.
"""

import bz2
import contextlib
import gc
import gzip
import io
import lzma
import zipfile

import psutil

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_ARCHIVES = (gzip.GzipFile, bz2.BZ2File, lzma.LZMAFile, zipfile.ZipFile)  # whole only once closed


def write_out_open_files() -> None:
    """Flush every open file, and close the compressed ones. Call it only as the process ends."""
    if all(getattr(file, "mode", "w") == "r" for file in psutil.Process().open_files()):
        return  # This spares the search, which takes a part of a second.
    gc.unfreeze()
    found = [each for each in gc.get_objects() if type(each) in _BUFFERED + _ARCHIVES]
    gc.freeze()
    for kinds, action in ((_BUFFERED, "flush"), (_ARCHIVES, "close"), (_BUFFERED, "flush")):
        for file in found:
            if type(file) in kinds:
                with contextlib.suppress(OSError, ValueError):
                    getattr(file, action)()
