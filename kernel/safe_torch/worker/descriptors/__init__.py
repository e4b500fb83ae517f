"""What lies outside the process: files, sockets, pipes, locks and timers.

After a rollback each of them works, or fails at once and is named. None may hang, spin or destroy data.
"""
