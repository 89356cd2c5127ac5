/* A test of ctest's has no wrapper, so it gets its lease here, when it starts CUDA.

   In its copy of this library, the page's path is a socket's. client/ctest/sockets.py has the other side. */
#include "meter.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

static pid_t program_pid;
static char given_page[PATH_BYTES];

/* Kills the test. WILL_FAIL or a pattern could pass one that merely exits. */
void end_refused_test(void) {
    dprintf(STDERR_FILENO, "\nleased: the test was refused GPU memory, so it is ended. The daemon's log says why.\n");
    if (page && page->test_pid) kill((pid_t)page->test_pid, SIGKILL);
    raise(SIGKILL);
}

static bool is_socket(const char *path) {
    struct stat found;
    return stat(path, &found) == 0 && S_ISSOCK(found.st_mode);
}

/* Replaces `path` with the first line of the answer from there, or with "" if nobody listens. */
static void ask_at(char path[PATH_BYTES], const char *visible) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, path, sizeof address.sun_path - 1);
    memset(path, 0, PATH_BYTES);
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), error;
    do error = connect(connection, (const struct sockaddr *)&address, sizeof address);
    while (error && errno == EINTR);
    if (!error) {
        char call[LIST_BYTES];
        snprintf(call, sizeof call, "%s%.*s\n", visible ? "=" : "", LIST_BYTES - 3, visible ? visible : "");
        send(connection, call, strlen(call), MSG_NOSIGNAL);
        for (size_t length = 0; !strchr(path, '\n');) {
            ssize_t count = read(connection, path + length, PATH_BYTES - 1 - length);
            if (count == 0 || (count < 0 && errno != EINTR)) end_refused_test();
            if (count > 0) length += (size_t)count;
        }
        *strchr(path, '\n') = '\0';
    }
    close(connection);
}

static void note_exit(int status, void *unused) {
    (void)unused;
    if (page && getpid() == program_pid) *(status ? &page->has_bad_exit : &page->has_good_exit) = true;
}

/* Returns the path of the test's page, for a view that is loaded later. */
EXPORT const char *leased_meter_kept_page(void) { return given_page; }

static void show_view(const char *path) {
    strcpy(given_page, path);
    void *view = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void (*use)(const char *) = view ? dlsym(view, "leased_view_use_page") : NULL;
    dlerror();
    if (use) use(path);
}

/* Waits for the test's lease, and takes its page. The supervisor's socket names that of the test's
   tenant, which names the page. */
void ask_for_page(const char *visible) {
    char path[PATH_BYTES];
    copy_inherited_path(path);
    /* A card's name begins as a number does, or with "GPU-" or "MIG-". */
    bool hides_cards = visible && strspn(visible, "0123456789+ GgMm") == 0;
    if (page || hides_cards || !is_socket(path)) return;
    lock();
    watch_signals();
    unlock();
    while (is_socket(path)) ask_at(path, visible);
    lock();
    unwatch_signals();
    bool has_page = take_page(path);
    unlock();
    if (!has_page) return;
    program_pid = getpid();
    on_exit(note_exit, NULL);
    show_view(path);
}

/* ---- For the test's tenant, through client/meter/page.py */

EXPORT void leased_meter_note_test(uint32_t pid) { page->test_pid = pid; }
EXPORT int leased_meter_has_passed(void) { return page->has_good_exit && !page->has_bad_exit; }
