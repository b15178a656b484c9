"""The ledger of published against measured numbers, and the runs that fill it. Not part of the installed package."""
