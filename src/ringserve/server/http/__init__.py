"""The HTTP layer under every route: connections, limits, keys, the audit log and wiping."""
