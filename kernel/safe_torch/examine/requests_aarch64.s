// The twin of requests_x86_64.s, which explains it.

        // A Siginfo, in requests.py.
        .set CODE, 8
        .set ACTION, 24
        .set SECONDS, 28
        .set CLONE_FLAGS, 32

        .text
take_gil:       .quad 0
sleep:          .quad 0
kill:           .quad 0
main_arena:     .quad 0
next_arena_at:  .quad 0
calls:          .quad 0                         // rows of a function and three arguments, up to a zero

        .org 48
handler:
        ldr w9, [x1, CODE]
        cmn w9, 78
        b.eq 1f
        ret
1:      mov x19, x1                             // the return from the signal restores every register
        mov x20, x30
        ldr w9, [x19, ACTION]
        cmp w9, 1
        b.lo 3f                                 // hold
        b.hi 2f
        ldr x16, take_gil
        blr x16
        b 3f

2:      mov x8, 220                             // clone
        ldr x0, [x19, CLONE_FLAGS]
        mov x1, 0
        svc 0
        cbz x0, in_the_copy

3:      mov x30, x20
        ldr w0, [x19, SECONDS]
        cbz w0, 4f
        ldr x16, sleep
        br x16
4:      mov x8, 172                             // kill(getpid(), SIGSTOP)
        svc 0
        mov w1, 19
        ldr x16, kill
        br x16

in_the_copy:
        ldr x9, main_arena                      // unlock each of malloc's arenas, which form a ring
        ldr x10, next_arena_at
        cbz x9, 6f
        mov x11, x9
5:      str wzr, [x11]
        ldr x11, [x11, x10]
        cmp x11, x9
        b.ne 5b

6:      ldr x20, calls
7:      ldp x16, x0, [x20]
        ldp x1, x2, [x20, 16]
        mov x3, x19                             // the last call starts a thread, and this is its argument
        blr x16
        ldr x9, [x20, 32]!
        cbnz x9, 7b

        cbz w0, 8f
        mov x8, 94                              // exit_group: there is no thread
        svc 0
8:      mov x8, 73                              // ppoll, for nothing and for ever
        mov x0, 0
        mov x1, 0
        mov x2, 0
        mov x3, 0
        svc 0
        b 8b
