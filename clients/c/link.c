/* The socket. It only hands over the shared memory and wakes the daemon, and it never waits. */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "internal.h"

enum { CHECK_PERIOD_NS = 1000000000 };

/* Frames: a length, then the MessagePack of {"type": ...}. */
#define ATTACH_FRAME                                                                               \
    PROFD_TEXT("\0\0\0\x0d\x81\xa4type\xa6"                                                        \
               "attach")
#define WAKE_FRAME PROFD_TEXT("\0\0\0\x0b\x81\xa4type\xa4wake")

bool descriptor_adopt(struct descriptor *descriptor, int number) {
    if (number >= 0 && number <= STDERR_FILENO) { /* else the program would print into it */
        int moved = fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        close(number);
        number = moved;
    }
    struct stat file;
    if (number < 0 || fstat(number, &file)) return false;
    *descriptor = (struct descriptor){number, file.st_dev, file.st_ino};
    return true;
}

static bool is_ours(const struct descriptor *descriptor) {
    struct stat file;
    return descriptor->number >= 0 && !fstat(descriptor->number, &file) &&
           file.st_dev == descriptor->device && file.st_ino == descriptor->inode;
}

void descriptor_close(struct descriptor *descriptor) {
    if (is_ours(descriptor)) close(descriptor->number);
    descriptor->number = -1;
}

/* Reads the environment once: getenv is unsafe while another thread changes it. */
void link_init(struct link *link) {
    const char *given = getenv("PROFD_SOCKET"), *runtime = getenv("XDG_RUNTIME_DIR");
    link->socket.number = -1;
    link->path_is_given = given && *given;
    if (link->path_is_given && strlen(given) < SOCKET_PATH_SIZE) strcpy(link->given_path, given);
    if (runtime && *runtime)
        snprintf(link->user_folder, SOCKET_PATH_SIZE, "%s/profd", runtime);
    else
        snprintf(link->user_folder, SOCKET_PATH_SIZE, "/tmp/profd-%u", (unsigned)geteuid());
}

static bool send_frame(int socket, profd_text frame, const int *descriptor) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct iovec data = {(void *)frame.data, frame.size};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (descriptor) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        rights->cmsg_len = CMSG_LEN(sizeof(int));
        memcpy(CMSG_DATA(rights), descriptor, sizeof(int));
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == (ssize_t)frame.size;
}

static bool attach(void *context, const char *path) {
    struct session *session = context;
    struct link *link = &session->link;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strcpy(address.sun_path, path);
    if (!*path || !descriptor_adopt(&link->socket,
                                    socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)))
        return false;
    bool connected = !connect(link->socket.number, (struct sockaddr *)&address, sizeof address);
    if (connected) let_daemon_read(link->socket.number);
    if (!connected || !send_frame(link->socket.number, ATTACH_FRAME, &session->memory.number)) {
        descriptor_close(&link->socket);
        return false;
    }
    /* Stay with this daemon: its successor takes the memory back, and a ring has one reader. */
    strcpy(link->given_path, address.sun_path);
    link->path_is_given = true;
    return true;
}

bool find_daemon(const struct link *link, bool (*reach)(void *context, const char *path),
                 void *context) {
    if (link->path_is_given) return reach(context, link->given_path);
    const char *folder = link->user_folder;
    char path[SOCKET_PATH_SIZE];
    struct stat status;
    bool is_own = !lstat(folder, &status) && S_ISDIR(status.st_mode) &&
                  status.st_uid == geteuid() &&
                  snprintf(path, sizeof path, "%s/profd.sock", folder) < (int)sizeof path;
    return (is_own && reach(context, path)) || reach(context, "/run/profd/profd.sock");
}

static bool is_connected(struct link *link) {
    struct pollfd socket = {.fd = link->socket.number};
    return is_ours(&link->socket) && poll(&socket, 1, 0) <= 0; /* it reports only a hang-up */
}

static void reconnect(struct session *session) {
    descriptor_close(&session->link.socket);
    if (!is_ours(&session->memory) || session->shared->header.switches & SWITCH_RETIRED) return;
    find_daemon(&session->link, attach, session);
}

void link_check(struct session *session) {
    struct link *link = &session->link;
    if (atomic_flag_test_and_set(&link->busy)) return;
    struct callers_state callers = set_aside();
    STORE(link->next_check, monotonic_ns() + CHECK_PERIOD_NS, relaxed);
    if (!is_connected(link)) reconnect(session);
    atomic_flag_clear(&link->busy);
    restore(callers);
}

void link_wake(struct session *session) {
    struct link *link = &session->link;
    if (atomic_flag_test_and_set(&link->busy)) return;
    struct callers_state callers = set_aside();
    if (is_ours(&link->socket)) send_frame(link->socket.number, WAKE_FRAME, NULL);
    atomic_flag_clear(&link->busy);
    restore(callers);
}
