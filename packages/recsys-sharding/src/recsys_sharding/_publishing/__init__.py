"""Updates that bring a served model level with its trainer.

- `folders`: an update's files, which docs/publishing.md describes for readers without this package.
- `publisher`: `Publisher`, which writes them.
- `serving`: `apply_updates`, which reads them into an unsharded model.
"""
