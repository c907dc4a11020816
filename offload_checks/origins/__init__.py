"""Finds the OpenFlow rule behind a fallback, and the OVN object behind that rule. It only reads."""
