"""The tree over HTTP. `site` decides every answer and knows no socket; `server` carries the answers."""
