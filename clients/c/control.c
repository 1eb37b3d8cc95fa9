/* The control calls of profd.h: a line of JSON each way, on a connection of their own. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#include "include/profd.h"
#include "internal.h"

enum { TIMEOUT_SECONDS = 120, LONGEST_REPLY = 1 << 20 };

static pthread_key_t result_key;

__attribute__((constructor)) static void load(void) { pthread_key_create(&result_key, free); }

const char *profd_result(void) {
    const char *result = pthread_getspecific(result_key);
    return result ? result : "";
}

static int conclude(int code, char *result) {
    free(pthread_getspecific(result_key));
    pthread_setspecific(result_key, result);
    return code;
}

static int fail(const char *what, const char *path) {
    char *message;
    return conclude(-1, asprintf(&message, "%s %s: %m", what, path) < 0 ? NULL : message);
}

struct call {
    int socket;
    struct sockaddr_un address;
};

static bool dial(void *context, const char *path) {
    struct call *call = context;
    struct timeval timeout = {.tv_sec = TIMEOUT_SECONDS};
    strcpy(call->address.sun_path, path);
    call->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (call->socket < 0) return false;
    setsockopt(call->socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    setsockopt(call->socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    if (!TEMP_FAILURE_RETRY(
            connect(call->socket, (struct sockaddr *)&call->address, sizeof call->address)))
        return true;
    close(call->socket);
    return false;
}

static char *read_line(int socket) {
    char *line = malloc(LONGEST_REPLY);
    for (size_t size = 0; line;) {
        ssize_t more = TEMP_FAILURE_RETRY(recv(socket, line + size, LONGEST_REPLY - 1 - size, 0));
        if (more <= 0) {
            errno = !more ? ECONNRESET : errno == EAGAIN ? ETIMEDOUT : errno;
            break;
        }
        line[size += (size_t)more] = '\0';
        if (line[size - 1] == '\n') return line;
    }
    free(line);
    return NULL;
}

/* The string, or the list of strings, that follows `key`: one a line. */
static char *strings_after(char *reply, const char *key) {
    const char *in = strstr(reply, key);
    char *out = reply;
    for (in = in ? in + strlen(key) : ""; *in == '"';) {
        if (out > reply) *out++ = '\n';
        for (in++; *in && *in != '"'; in++) *out++ = *in == '\\' && in[1] ? *++in : *in;
        in += strncmp(in, "\",\"", 3) || !strchr(key, '[') ? strlen(in) : 2;
    }
    return strndup(reply, (size_t)(out - reply));
}

static int ask(const char *request) {
    profd_core_reconnect(); /* a daemon that has just started may not know this process yet */
    struct link link = {0};
    link_init(&link);
    struct call call = {.address.sun_family = AF_UNIX};
    const char *path = call.address.sun_path;
    if (!find_daemon(&link, dial, &call)) return fail("no profd daemon at", path);

    bool was_sent =
        TEMP_FAILURE_RETRY(send(call.socket, request, strlen(request), MSG_NOSIGNAL)) > 0;
    char *reply = was_sent ? read_line(call.socket) : NULL;
    int code = reply ? 0 : fail("no answer from the daemon at", path);
    close(call.socket);
    if (reply && strstr(reply, "{\"type\":\"ok\"") == reply)
        code = conclude(0, strings_after(reply, "\"paths\":["));
    else if (reply)
        code = conclude(-1, strings_after(reply, "\"message\":"));
    free(reply);
    return code;
}

int profd_start(void) { return ask("{\"type\":\"start\"}\n"); }
int profd_stop(void) { return ask("{\"type\":\"stop\"}\n"); }
int profd_dump(void) { return ask("{\"type\":\"dump\"}\n"); }
