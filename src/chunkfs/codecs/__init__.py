"""Bytes in, bytes or arrays out. Codecs know no files, import their libraries on first use, and raise SourceError."""

Bytes = bytes | bytearray | memoryview
