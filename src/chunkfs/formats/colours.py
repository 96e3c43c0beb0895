"""The channels of a colour image."""

from chunkfs.formats.nodes import Channel

RGB = (Channel("red", "FF0000"), Channel("green", "00FF00"), Channel("blue", "0000FF"))
