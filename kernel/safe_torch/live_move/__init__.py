"""Moves a whole process's work into a fresh one while both run: its variables, and the state inside its libraries.

It joins `variables`, which goes one way, with `library_state`, whose two ends must talk. Start at `sending.send` and
`receiving.receive`. `conversation` gives the order.
"""
