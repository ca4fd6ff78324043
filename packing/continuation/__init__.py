"""An earlier plan and new data in; the packs to keep and what is left to draw out."""
