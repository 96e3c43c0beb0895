"""WKW and webKnossos: a dataset holds layers, a layer holds mags, and a mag holds files. Each can be a source."""

import itertools

from chunkfs.errors import AccessDeniedError, SourceError, UnlistableError
from chunkfs.formats.nodes import Node, Opener, Pyramid
from chunkfs.formats.wkw.dataset import PROPERTIES, open_dataset
from chunkfs.formats.wkw.files import HEADER_FILE, index_in
from chunkfs.formats.wkw.header import HEADER_BYTES, MAGIC, VERSION
from chunkfs.formats.wkw.mag import Mag, open_file, open_layer, open_mag
from chunkfs.storage import File, Place

# Every folder passes through here, however large. A layer has few children, and a mag shows itself in the first few.
_NAMES_TO_CONSIDER = 200


def recognise(place: Place, opener: Opener) -> Node | None:
    if place.is_file():
        if place.name in (PROPERTIES, HEADER_FILE):
            return opener(place.parent)
        file = place.file()
        return open_file(file) if file and _is_wkw(file) else None
    properties, header = place.store.map(Place.file, [place / PROPERTIES, place / HEADER_FILE])
    if properties:
        return open_dataset(properties, opener)
    names = [] if header else _folder_names(place)
    is_mag = header or any(index_in(name, 2) is not None for name in names)
    if is_mag and (level := open_mag(place)):
        return Pyramid(levels=(level,))
    # Numbers that are not all mags belong to something else, such as the chunks of another format.
    if any(name.isdigit() and not Mag.from_name(name) for name in names):
        return None
    return open_layer(place, {mag: name for name in sorted(names, reverse=True) if (mag := Mag.from_name(name))})


def _is_wkw(file: File) -> bool:
    if file.place.name.endswith(".wkw") and not file.place.name.startswith("._"):  # macOS leaves such companions
        return True
    try:
        return file.size > HEADER_BYTES and file.read(0, 4) == MAGIC + bytes([VERSION])
    except SourceError:  # whoever reads it as a plain file will find out
        return False


def _folder_names(place: Place) -> list[str]:
    try:
        children = list(itertools.islice(place.list(), _NAMES_TO_CONSIDER))
    except (UnlistableError, AccessDeniedError):
        return ["1"] if (place / "1" / HEADER_FILE).is_file() else []
    return [name for name, is_folder in children if is_folder is not False]
