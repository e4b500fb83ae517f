# The routines that cannot be Python: they run on a thread that must not take the GIL, a lock or any memory.
# `stubs.py` holds them assembled, so that installing needs no compiler. A test checks that the two agree.

        .intel_syntax noprefix

        # A PauseRequest, in stubs.py.
        .set GATE, 0
        .set STATE, 4
        .set TIMEOUT, 8
        .set PROGRAM_COUNTER, 16
        .set STACK_POINTER, 24
        .set AGAIN, 32
        .set FRAME, 40
        .set DESCRIPTOR, 48
        .set TICK, 56

        # The saved registers in a signal frame.
        .set SAVED_R8, 40
        .set SAVED_RDI, 104
        .set SAVED_RAX, 144
        .set SAVED_RSP, 160
        .set SAVED_RIP, 168
        .set SAVED_VECTORS, 224
        .set SAVED_MASK, 296

        .text
glibcs_handler:
        .quad 0

        .org 16
# The signal handler. It waits until its request's gate opens, or until its timeout runs out.
pause:
        endbr64
        cmp dword ptr [rsi + 8], -77            # si_code: any other signal is glibc's own
        je 1f
        jmp [rip + glibcs_handler]
1:      mov rbx, [rsi + 24]                     # si_value: the request
        mov r12, rdx

        # If the signal cut short the expected system call, arrange for it to be made again.
        cmp qword ptr [r12 + SAVED_RAX], -4     # EINTR
        jne 2f
        mov rax, [r12 + SAVED_RIP]
        cmp rax, [rbx + PROGRAM_COUNTER]
        jne 2f
        mov rax, [r12 + SAVED_RSP]
        cmp rax, [rbx + STACK_POINTER]
        jne 2f
        mov rax, [rbx + AGAIN]
        mov [r12 + SAVED_RAX], rax
        sub qword ptr [r12 + SAVED_RIP], 2

2:      mov [rbx + FRAME], r12
        mov eax, 158                            # arch_prctl(ARCH_GET_FS)
        mov edi, 0x1003
        lea rsi, [rbx + DESCRIPTOR]
        syscall
        mov dword ptr [rbx + STATE], 1          # paused
        mov eax, 202                            # futex(FUTEX_WAKE_PRIVATE)
        lea rdi, [rbx + STATE]
        mov esi, 129
        mov edx, 1
        syscall

3:      mov eax, 202                            # futex(FUTEX_WAIT_PRIVATE), while the gate is 1
        lea rdi, [rbx + GATE]
        mov esi, 128
        mov edx, 1
        lea r10, [rbx + TICK]
        syscall
        cmp dword ptr [rbx + GATE], 0
        je 4f
        lock dec qword ptr [rbx + TIMEOUT]
        jg 3b
        # Say "leaving" before the last look at the timeout, so that whoever raises that and then reads "paused"
        # may edit the frame.
        mov eax, 3
        xchg [rbx + STATE], eax
        cmp qword ptr [rbx + TIMEOUT], 0
        jle 4f
        mov dword ptr [rbx + STATE], 1
        jmp 3b
4:      mov dword ptr [rbx + STATE], 2          # gone on

        # restart_syscall resumes a sleep or a poll with just the time that it had left. Returning from a handler
        # makes the system forget that time, so in this one case the registers are put back by hand.
        cmp qword ptr [r12 + SAVED_RAX], 219
        jne 5f
        mov rcx, [r12 + SAVED_RIP]
        cmp word ptr [rcx], 0x050f              # at a `syscall`, rcx and r11 hold nothing
        jne 5f
        mov rdi, [r12 + SAVED_VECTORS]
        cmp dword ptr [rdi + 464], 0x46505853   # saved by xsave
        je 6f
5:      ret

6:      mov eax, [rdi + 472]
        mov edx, [rdi + 476]
        xrstor64 [rdi]
        mov eax, 14                             # rt_sigprocmask(SIG_SETMASK)
        mov edi, 2
        lea rsi, [r12 + SAVED_MASK]
        xor edx, edx
        mov r10d, 8
        syscall
        lea rsp, [r12 + SAVED_R8]
        pop r8
        pop r9
        pop r10
        pop r11
        pop r12
        pop r13
        pop r14
        pop r15
        pop rdi
        pop rsi
        pop rbp
        pop rbx
        pop rdx
        pop rax
        mov rcx, [rsp + 16]
        mov rsp, [rsp + 8]
        jmp rcx

        .org 416
# The start of a revived thread. Its argument is a StartRecord, in stubs.py.
revive:
        endbr64
        mov rbx, rdi
        mov eax, 273                            # set_robust_list
        mov rdi, [rbx]
        mov esi, 24
        syscall
        mov eax, 334                            # rseq; with a size of zero it only fails
        mov rdi, [rbx + 8]
        mov rsi, [rbx + 16]
        xor edx, edx
        mov r10d, 0x53053053
        syscall
        mov rsp, [rbx + 24]
        mov eax, 15                             # rt_sigreturn restores all the rest
        syscall

        .org 480
# What follows is copied for each function of a library that is not to see its new process id.
true_id:
        .long 0
known_id:
        .long 0
libcs_function:
        .quad 0

# In place of getpid.
give_id:
        endbr64
        mov eax, 39                             # getpid
        syscall
        cmp eax, [rip + true_id]
        cmove eax, [rip + known_id]
        ret

        .org 528
# In place of a function whose first argument is a process id.
take_id:
        endbr64
        push rcx
        mov eax, 39
        syscall
        pop rcx
        cmp eax, [rip + true_id]
        jne 1f
        cmp edi, [rip + known_id]
        cmove edi, eax
1:      jmp [rip + libcs_function]
        .org 576
