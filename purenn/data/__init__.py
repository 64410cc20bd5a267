"""Readers for small, standard data sets. Nothing is downloaded."""

from purenn.data.readers import digits, idx, mnist, ucr

__all__ = ["digits", "idx", "mnist", "ucr"]
