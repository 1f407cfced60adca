/*
 * What the guest's busybox lacks.
 *
 *   probe watch PATH...   prints "ready", then a line for each inotify event
 *   probe flock PATH      prints "ready", waits for the lock, then copies the file to its output
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <unistd.h>

static char bytes[4096] __attribute__((aligned(8)));

static int watch(char **paths)
{
	const unsigned changes = IN_ALL_EVENTS & ~(IN_ACCESS | IN_OPEN | IN_CLOSE_NOWRITE);
	int fd = inotify_init();
	unsigned cookie = 0;
	long len;

	for (; *paths; paths++)
		if (inotify_add_watch(fd, *paths, changes) < 0)
			return 1;
	puts("ready");
	while ((len = read(fd, bytes, sizeof bytes)) > 0) {
		struct inotify_event *event;

		for (long at = 0; at < len; at += sizeof *event + event->len) {
			event = (struct inotify_event *)(bytes + at);
			printf("%d %#x %s%s\n", event->wd, event->mask, event->len ? event->name : "-",
			       event->cookie && event->cookie == cookie ? " paired" : "");
			cookie = event->cookie ?: cookie;
		}
	}
	return 1;
}

static void ignore(int signal)
{
}

static int lock(const char *path)
{
	int fd = open(path, O_RDONLY);

	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL);
	puts("ready");
	if (flock(fd, LOCK_EX))
		return puts(strerrorname_np(errno)) < 0;
	puts("locked");
	return read(fd, bytes, sizeof bytes - 1) > 0 && fputs(bytes, stdout) < 0;
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	return strcmp(argv[1], "watch") ? lock(argv[2]) : watch(argv + 2);
}
