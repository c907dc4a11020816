"""Readers for the parts of HostState that no lower package has."""
