/*
 * PID 1 of the test guests. It connects to host port 1 once it is ready, then serves one command
 * on each connection to its own port 1. A command is a line; the connection is its input and output.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

enum { CONTROL = 1, PERIOD = 251, CHUNK = PERIOD * 256 };

static long must(long result, const char *what)
{
	if (result < 0) {
		perror(what);
		exit(1);
	}
	return result;
}

static int dial(unsigned port)
{
	struct sockaddr_vm to = { .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_HOST, .svm_port = port };
	int fd = must(socket(AF_VSOCK, SOCK_STREAM, 0), "socket");

	return connect(fd, (struct sockaddr *)&to, sizeof to) ? -1 : fd;
}

static void write_all(int fd, const char *bytes, long len)
{
	for (long done = 0; done < len;)
		done += must(write(fd, bytes + done, len - done), "write");
}

static void copy(int from, int to)
{
	static char bytes[CHUNK];
	long len;

	while ((len = must(read(from, bytes, sizeof bytes), "read")))
		write_all(to, bytes, len);
}

/* Byte i is i % PERIOD. */
static void pattern(long len)
{
	static char bytes[CHUNK];

	for (int i = 0; i < CHUNK; i++)
		bytes[i] = i % PERIOD;
	for (; len > 0; len -= CHUNK)
		write_all(1, bytes, len < CHUNK ? len : CHUNK);
}

/* Fills memory, and when told to frees all but one page of each MiB, so no 2 MiB is free in a run. */
static void fragment(long mib)
{
	char byte, *memory = mmap(0, mib << 20, PROT_READ | PROT_WRITE,
				  MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	for (long at = 0; at < mib << 20; at += 4096)
		memory[at] = 1;
	write_all(1, "+", 1);
	must(read(0, &byte, 1), "read");
	for (long i = 0; i < mib; i++)
		must(madvise(memory + (i << 20), (1 << 20) - 4096, MADV_DONTNEED), "madvise");
	must(read(0, &byte, 1), "read");
}

static void udp_echo(void)
{
	static char bytes[65536];
	struct sockaddr_in at = { .sin_family = AF_INET, .sin_port = htons(7) };
	socklen_t size = sizeof at;
	int fd = must(socket(AF_INET, SOCK_DGRAM, 0), "socket");

	must(bind(fd, (struct sockaddr *)&at, size), "bind");
	write_all(1, "+", 1);
	for (;;) {
		long len = must(recvfrom(fd, bytes, sizeof bytes, 0, (struct sockaddr *)&at, &size), "recv");

		must(sendto(fd, bytes, len, 0, (struct sockaddr *)&at, size), "send");
	}
}

static void serve(void)
{
	char line[4096] = "", *argument;

	for (size_t i = 0; i < sizeof line - 1 && read(0, line + i, 1) == 1 && line[i] != '\n'; i++)
		;
	line[strcspn(line, "\n")] = 0;
	argument = line;
	strsep(&argument, " ");

	if (!strcmp(line, "echo")) {
		copy(0, 1);
	} else if (!strcmp(line, "pattern")) {
		pattern(atol(argument));
	} else if (!strcmp(line, "farewell")) {
		write_all(1, argument, strlen(argument));
		shutdown(1, SHUT_WR);
		copy(0, must(open("/heard", O_WRONLY | O_CREAT, 0600), "open"));
	} else if (!strcmp(line, "put")) {
		int fd = must(open(argument, O_WRONLY | O_CREAT, 0755), "open");

		copy(0, fd);
		close(fd);
	} else if (!strcmp(line, "lock")) {
		int fd = must(open(argument, O_RDWR), "open");

		write_all(1, "+", 1);
		must(flock(fd, LOCK_EX), "flock");
		printf("locked");
	} else if (!strcmp(line, "dial")) {
		int fd = dial(atoi(argument));

		if (fd < 0)
			printf("%s", strerrorname_np(errno));
		else
			copy(fd, 1);
	} else if (!strcmp(line, "flood")) {
		int count = 0;

		must(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 4096, 4096 }), "setrlimit");
		while (dial(atoi(argument)) >= 0)
			count++;
		dprintf(1, "%d %s\n", count, strerrorname_np(errno));
		copy(0, 1);
	} else if (!strcmp(line, "fragment")) {
		fragment(atol(argument));
	} else if (!strcmp(line, "udp-echo")) {
		udp_echo();
	} else if (!strcmp(line, "reboot")) {
		reboot(RB_AUTOBOOT);
	} else if (!strcmp(line, "sh")) {
		dup2(1, 2);
		must(execl("/busybox", "sh", "-ec", argument, NULL), "exec");
	}
	exit(0);
}

static void quit(int signal)
{
	static const char words[] = "init says goodbye \033[2J\n";

	write_all(2, words, sizeof words - 1);
	_exit(signal);
}

int main(void)
{
	struct sockaddr_vm at = { .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = CONTROL };
	int listener = must(socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");

	mkdir("/proc", 0755);
	mkdir("/sys", 0755);
	must(mount("proc", "/proc", "proc", 0, NULL), "mount /proc");
	must(mount("sys", "/sys", "sysfs", 0, NULL), "mount /sys");
	must(mount("dev", "/dev", "devtmpfs", 0, NULL), "mount /dev");
	must(bind(listener, (struct sockaddr *)&at, sizeof at), "bind");
	must(listen(listener, 1024), "listen");
	signal(SIGCHLD, SIG_IGN);
	signal(SIGTERM, quit);
	close(must(dial(CONTROL), "dial"));

	for (;;) {
		int fd = must(accept4(listener, NULL, NULL, SOCK_CLOEXEC), "accept");

		if (must(fork(), "fork") == 0) {
			signal(SIGCHLD, SIG_DFL);
			dup2(fd, 0);
			dup2(fd, 1);
			serve();
		}
		close(fd);
	}
}
