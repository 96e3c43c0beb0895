"""preview."""

import logging

import click

from chunkfs.cli.flags import source_command
from chunkfs.cli.inspecting import open_tree
from chunkfs.cli.output import say, write
from chunkfs.errors import OptionError
from chunkfs.options import TreeSpec


@source_command("preview")
@click.argument("path", default="")
@click.option("-o", "--output", type=click.Path(), required=True, metavar="FILE.png", help="- for standard output.")
@click.option("--size", type=click.IntRange(16, 4096), default=512, show_default=True, help="Pixels to a slice.")
@click.option("--at", metavar="X,Y,Z", help="Slice the finest level at this voxel, in the tree's indices.")
def preview(spec: TreeSpec, path: str, output: str, size: int, at: str | None) -> None:
    """Draw the xy, xz and yz slices of a volume as a PNG.

    PATH is a pyramid or one level; by default, the first in SOURCE. The level and the place are chosen to show data.

    \b
    Examples:
      chunkfs preview /data/em -o em.png
      chunkfs preview /data/wk-dataset segmentation -o cells.png --at 900,700,64
    """
    from chunkfs.tools.preview import preview as draw
    from chunkfs.tools.protection import output_path

    try:
        point = None if at is None else tuple(map(int, at.split(",")))
    except ValueError:
        raise OptionError(f"--at must be X,Y,Z, in whole numbers, not {at!r}") from None
    with open_tree(spec) as tree:
        png, slices = draw(tree, path, size, point)
        target = None if output == "-" else output_path(tree, output, [slices.path])
    if not slices.has_data:
        logging.getLogger("chunkfs").warning("found no data to show%s", "" if at else "; --at chooses the place")
    if target is None:
        write([png])
        return
    with open(target, "wb") as file:
        file.write(png)
    names = slices.level.calibration.axes
    planes = ", ".join("".join(names[axis] for axis in axes) for axes in slices.planes)
    box = ",".join(f"{start}:{stop}" for start, stop in zip(*slices.window, strict=True))
    say(f"{output}: {planes} of {slices.path or 'the array'} at {','.join(map(str, slices.point))}, showing {box}")


COMMANDS = (preview,)
