/* Preloaded into a test's process, to make its storage fail or stall. The process sets the variables through ctypes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

atomic_long write_error; /* The errno of writes, once `room` more bytes are written. */
atomic_long room;
atomic_long longest_write; /* Longer writes are cut short, and every other one is interrupted. */
atomic_long read_error;
atomic_long sync_error;
atomic_long link_error;
atomic_long rename_error;
atomic_long rename_delay; /* In microseconds. */
atomic_long create_error;
atomic_long stall; /* While set, reads and writes wait, once `room` more bytes have passed. */
atomic_long stalled; /* How many have waited. */
atomic_long passed; /* Bytes read and written. */

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define FAIL_WITH(error) if (error) return errno = error, -1

static int is_file(int fd) {
    struct stat status;
    return fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
}

static void pass(size_t size) {
    if (stall && (room -= size) < 0) {
        stalled++;
        while (stall) usleep(1000);
    }
    passed += size;
}

ssize_t write(int fd, const void *bytes, size_t size) {
    static atomic_long calls;
    if (is_file(fd)) {
        pass(size);
        if (write_error && (room -= size) < 0) FAIL_WITH(write_error);
        if (longest_write && calls++ % 2) FAIL_WITH(EINTR);
        if (longest_write && size > (size_t)longest_write) size = longest_write;
    }
    return REAL(write)(fd, bytes, size);
}

ssize_t pread64(int fd, void *bytes, size_t size, off64_t offset) {
    FAIL_WITH(read_error);
    pass(size);
    return REAL(pread64)(fd, bytes, size, offset);
}

int fsync(int fd) {
    FAIL_WITH(sync_error);
    return REAL(fsync)(fd);
}

int linkat(int from_directory, const char *from, int to_directory, const char *to, int flags) {
    FAIL_WITH(link_error);
    return REAL(linkat)(from_directory, from, to_directory, to, flags);
}

int rename(const char *from, const char *to) {
    FAIL_WITH(rename_error);
    if (rename_delay) usleep(rename_delay);
    return REAL(rename)(from, to);
}

/* The engine makes this system call itself, so only the kernel can refuse it. It holds for threads started later too. */
int refuse_rename_flags(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_renameat2, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    if (flags & O_CREAT) FAIL_WITH(create_error);
    return REAL(open64)(path, flags, mode);
}
