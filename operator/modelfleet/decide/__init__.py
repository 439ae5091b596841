"""Turns a snapshot of one service into writes and a status, with no I/O and no clock."""
