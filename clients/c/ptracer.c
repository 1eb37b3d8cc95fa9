/* Under Yama, as on Ubuntu, even the user's own daemon needs our leave to read our stacks. */
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "internal.h"

/* A process can name only one reader. These libraries name everyone, for their own transfers:
 * that lets the daemon in too, and replacing it would break them. */
static const char *const OPEN_TO_ALL[] = {"/libmpi", "/libuct",      "/libfabric",
                                          "/libpsm", "/libopen-pal", NULL};
/* It makes sockets for others, and naming it would name all that it has started. */
static const char *const SERVICE_MANAGER[] = {"systemd\n", NULL};

/* True too if there is no telling. */
static bool file_mentions(const char *path, const char *const words[]) {
    FILE *file = fopen(path, "re");
    if (!file) return true;
    bool found = false;
    for (char line[512]; !found && fgets(line, sizeof line, file);)
        for (const char *const *word = words; *word; word++) found |= strstr(line, *word) != NULL;
    fclose(file);
    return found;
}

void let_daemon_read(int socket) {
    struct ucred daemon;
    socklen_t size = sizeof daemon;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &daemon, &size) || !daemon.pid || !daemon.uid ||
        daemon.uid != geteuid())
        return;
    char name[32];
    snprintf(name, sizeof name, "/proc/%d/comm", (int)daemon.pid);
    if (!file_mentions(name, SERVICE_MANAGER) && !file_mentions("/proc/self/maps", OPEN_TO_ALL))
        prctl(PR_SET_PTRACER, (unsigned long)daemon.pid, 0, 0, 0);
}
