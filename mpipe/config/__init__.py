"""Builds recipes from typed settings, YAML files and command-line overrides."""
