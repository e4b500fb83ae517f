"""Finds the state inside imported modules, with no list of what to look for.

The new process imports what the old one had, and describes all that its modules hold (`survey`). The old process
walks its own modules beside that description and pairs each object with its counterpart (`pairing`). What differs is
a change (`changes`), which is moved, left as a cache, or named (`judging`). A paired object is never copied: whatever
refers to it is pointed at its counterpart, so a dictionary that a library shares stays shared.
"""
