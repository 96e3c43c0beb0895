"""Looking into a disk cache from outside."""


def entries_in(folder):
    return sorted(folder.glob("chunkfs-cache-v1/??/*"))


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def bytes_sent(server):
    """Requests for the content of a file, other than the single byte with which a server is probed."""
    return [each for each in server.log if each.method == "GET" and each.status < 300 and len(each.body) > 1]
