"""Adapters by which other libraries use fuselane. Each imports its library, so none is imported here."""
