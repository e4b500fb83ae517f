"""Which libraries are kept from seeing a new process id, in a child that keeps their threads."""

import os
import subprocess
import sys

import pytest

POOL = """
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <unistd.h>
static sem_t job, done;
static int owner = -1;
int by_chance[] = {1, BY_CHANCE};
static void *serve(void *_) { for (;;) if (!sem_wait(&job)) sem_post(&done); }
void start(int stores) { pthread_t t; if (stores) owner = getpid(); pthread_create(&t, 0, serve, 0); }
int use(void) { sem_post(&job); sem_wait(&done); return getpid(); }
FILE *spill(char *path) { return fopen(path, "w"); }
"""
CALLER = """
import ctypes, os, subprocess, safe_torch
for name, stores in (("checks", 1), ("spills", 0)):
    subprocess.run(f"gcc -shared -fPIC -pthread -DBY_CHANCE={os.getpid()} pool.c -o {name}.so".split(), check=True)
    lib = ctypes.CDLL(f"./{name}.so"); lib.start(stores); lib.use()
    seen, true = safe_torch.isolated(lambda: (lib.use(), os.getpid()), timeout=30)()
    print({os.getpid(): "old", true: "true"}[seen], lib.use() == os.getpid())
"""


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="threads are kept on x86-64")
def test_a_library_that_opens_files_sees_the_true_id_unless_it_has_stored_the_old_one(tmp_path):
    (tmp_path / "pool.c").write_text(POOL)
    result = subprocess.run([sys.executable, "-c", CALLER], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.stdout == "old True\ntrue True\n", result.stderr
