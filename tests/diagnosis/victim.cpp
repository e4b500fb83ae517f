// Native code that fails in every way the rules know. Some functions only borrow a real library's name or message.
#include <cassert>
#include <cfenv>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <execinfo.h>
#include <mutex>
#include <pthread.h>
#include <stdexcept>
#include <thread>
#include <unistd.h>

static std::mutex left, right;
static void forever() { for (volatile int turn = 0;; turn = 1) {} }
static void block() { left.lock(); left.lock(); }

struct Grid { ~Grid(); };
Grid::~Grid() { *(volatile int *)0 = 1; }

static void print_backtrace(int) {
    void *stack[6];
    fputs("Segmentation fault: 11\n", stderr);
    backtrace_symbols_fd(stack, backtrace(stack, 6), 2);
    exit(255);
}

extern "C" {
int newer_call();

void say_and_abort(const char *words) { fprintf(stderr, "%s\n", words); abort(); }
void say_and_exit(const char *words) { fprintf(stderr, "%s\n", words); exit(1); }
int read_at(long address) { return *(volatile int *)address; }
int read_far() { return read_at(0x7000000000); }
int call(int (*function)()) { return function(); }
int grid_blas_read() { return *(volatile int *)0; }
int grid_blas_call(int (*function)()) { return function(); }
void write_constant() { *(volatile char *)"constant" = 0; }
void free_twice() { void *volatile block = malloc(24); free(block); free(block); }
int recurse(int depth) { volatile char pad[512]; pad[0] = 1; return recurse(depth + 1) + pad[0]; }
int divide(int a, int b) { return a / b; }
void trap_floats() { feenableexcept(FE_DIVBYZERO); volatile double zero = 0; zero = 1 / zero; }
void trap() { __builtin_trap(); }
#ifdef __x86_64__
void use_unknown_instruction() { asm(".byte 0x06"); }
#endif
void check(int rows) { assert(rows > 0); }
void throw_in_thread() { std::thread([] { throw std::range_error("short page"); }).join(); }
void drop_running_thread() { std::thread running(pause); }
void *allocate(int bits) { return new char[1UL << bits]; }
int handle_own_fault() { signal(SIGSEGV, print_backtrace); return read_at(0); }
int use_missing_symbol() { return newer_call(); }
void destroy() { Grid grid; }
int __pyx_pf_walk() { return *(volatile int *)0x7000000000; }
int blas_thread_server() { return *(volatile int *)0; }

void join_callback(void (*callback)()) { std::thread(callback).join(); }
void spin_until_called(void (*callback)()) { std::thread([=] { callback(); }).detach(); forever(); }
void lock_in_both_orders() {
    left.lock();
    std::thread other([] { right.lock(); left.lock(); });
    while (right.try_lock()) { right.unlock(); std::this_thread::yield(); }
    right.lock();
}
void lock_twice() { block(); }
void lock_after_holder_ends() { std::thread([] { left.lock(); }).join(); left.lock(); }
void hold_in_thread() {
    std::thread([] { right.lock(); pause(); }).detach();
    while (right.try_lock()) { right.unlock(); std::this_thread::yield(); }
}
void take_held_lock() { right.lock(); }
void destroy_awaited_condition() {
    static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static volatile bool is_waiting;
    std::thread([] { pthread_mutex_lock(&mutex); is_waiting = true; pthread_cond_wait(&condition, &mutex); }).detach();
    while (!is_waiting) std::this_thread::yield();
    pthread_mutex_lock(&mutex);
    pthread_cond_destroy(&condition);
}
void gomp_team_barrier_wait_end() { for (;;) pause(); }
void dbdsqr_() { forever(); }
void compute() { forever(); }
void wait_at_exit() { atexit(block); }
void crash_at_exit() { atexit([] { read_at(0); }); }

// The last of `callers` threads to arrive crashes, with all the others inside.
void crowd(int callers) {
    static int inside;
    if (__atomic_add_fetch(&inside, 1, __ATOMIC_SEQ_CST) == callers) read_far();
    for (;;) pause();
}

void read_misaligned() {
    typedef float Four __attribute__((vector_size(16)));
    alignas(16) static char bytes[32];
    char *volatile start = bytes + 1;
    volatile Four four = *(Four *)start;
}

static int churners;
void churn() {
    __atomic_add_fetch(&churners, 1, __ATOMIC_SEQ_CST);
    for (volatile int turns = 0;; turns = 1) {}
}
void await_churners(int count) {
    while (__atomic_load_n(&churners, __ATOMIC_SEQ_CST) < count) usleep(1000);
}
}
