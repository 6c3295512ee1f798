"""oned's records, their parsers, and the resource accounting that both modes share."""
