"""Finds the state inside imported modules, with no list of what to look for.

The new process imports what the old one had, and describes all that its modules hold (`survey`). The old process
walks its own modules beside that description and pairs each object with its counterpart (`pairing`). What differs is
a change (`changes`), which is moved, left as a cache, or named (`judging`). A paired object is never copied: whatever
refers to it is pointed at its counterpart, so a dictionary that a library shares stays shared.

The user's own modules are not imported again. They start empty (`modules`), so that all they hold is a change, and
their definitions travel by value (`by_value`, `user_globals`). What no survey can see is in `native_state`,
`called_setters`, `cached_results` and `native_libraries`. `live_move.library_stage` runs all this in order.

A survey cannot see: native state that a library set for itself; a change deep inside a library's very large native
object; and patches to the kernel's own classes.
"""
