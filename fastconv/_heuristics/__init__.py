"""Block sizes, thread balance and workspace, as pure functions of a problem and a machine."""
