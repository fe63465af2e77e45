"""Formats what people read: progress, tables and pages."""
