"""The flows of the kernel's Open vSwitch datapath, read over netlink and spelled as `dpctl/dump-flows -m` does."""
