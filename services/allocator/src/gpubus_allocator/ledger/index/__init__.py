"""The ledger as sets of bits, so that one operation tests every node."""
