"""What a batch holds, and how a reply becomes one."""
