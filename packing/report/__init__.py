"""Figures from a plan, as text, JSON and HTML."""

from packing.report.figures import describe
from packing.report.text import summary

__all__ = ["describe", "summary"]
