"""Qdiscs and flower filters, read over netlink, and their translation into datapath flows."""
