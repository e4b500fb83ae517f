# The handler of `parking.REQUEST`. It cannot be Python: it runs in a process whose heap and interpreter may be broken.
# `requests.py` holds it assembled, so that installing needs no compiler. A test checks that the two agree.
#
# It always ends by a jump into libc, never by a call, so that an unwinder meets no frame of ours.

        .intel_syntax noprefix

        # A Siginfo, in requests.py.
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
calls:          .quad 0                         # rows of a function and three arguments, up to a zero

        .org 48
handler:
        endbr64
        cmp dword ptr [rsi + CODE], -78
        je 1f
        ret
1:      push rbx
        mov rbx, rsi
        cmp dword ptr [rbx + ACTION], 1
        jb 3f                                   # hold
        ja 2f
        call [rip + take_gil]
        jmp 3f

2:      mov eax, 56                             # clone
        mov rdi, [rbx + CLONE_FLAGS]
        xor esi, esi
        syscall
        test rax, rax
        jz in_the_copy

3:      mov edi, [rbx + SECONDS]
        pop rbx
        test edi, edi
        jz 4f
        jmp [rip + sleep]
4:      mov eax, 39                             # kill(getpid(), SIGSTOP)
        syscall
        mov edi, eax
        mov esi, 19
        jmp [rip + kill]

in_the_copy:
        mov rax, [rip + main_arena]             # unlock each of malloc's arenas, which form a ring
        mov rdx, [rip + next_arena_at]
        test rax, rax
        jz 6f
5:      mov dword ptr [rax], 0
        mov rax, [rax + rdx]
        cmp rax, [rip + main_arena]
        jne 5b

6:      mov rbp, [rip + calls]
7:      mov rdi, [rbp + 8]
        mov rsi, [rbp + 16]
        mov rdx, [rbp + 24]
        mov rcx, rbx                            # the last call starts a thread, and this is its argument
        call [rbp]
        add rbp, 32
        cmp qword ptr [rbp], 0
        jne 7b

        mov edi, eax
        test eax, eax
        jz 8f
        mov eax, 231                            # exit_group: there is no thread
        syscall
8:      mov eax, 34                             # pause
        syscall
        jmp 8b
