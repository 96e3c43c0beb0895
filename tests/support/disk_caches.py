"""Looking into a disk cache from outside."""

from contextlib import suppress


def entries_in(folder):
    return sorted(folder.glob("chunkfs-cache-v1/??/*"))


def bytes_in(folder):
    total = 0
    for path in folder.glob("chunkfs-cache-v1/*/*"):
        with suppress(FileNotFoundError):  # eviction goes on in the background
            total += path.stat().st_size
    return total


def bytes_sent(server):
    """Requests for the content of a file, other than the single byte with which a server is probed."""
    return [each for each in server.log if each.method == "GET" and each.status < 300 and len(each.body) > 1]
