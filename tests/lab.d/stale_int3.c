// SPDX-License-Identifier: GPL-2.0
/*
 * Lets the lab's kernel survive patching its own code on more than one emulated CPU.
 *
 * To flip a static key, as making a VM or a cgroup does, Linux puts an int3 on an instruction and
 * then replaces it. QEMU 7.2 can translate the int3 on one CPU while another overwrites it, and
 * keep that translation. The kernel then traps on an int3 that is not in memory, and panics.
 */
#include <linux/kdebug.h>
#include <linux/module.h>
#include <asm/text-patching.h>

static int retry_stale_int3(struct notifier_block *self, unsigned long event, void *data)
{
	struct pt_regs *regs = ((struct die_args *)data)->regs;
	unsigned long cr0;
	u8 *instruction;

	if (event != DIE_INT3 || user_mode(regs))
		return NOTIFY_DONE;
	instruction = (u8 *)regs->ip - INT3_INSN_SIZE;

	/*
	 * Any store to the byte makes QEMU drop the translation. This one changes nothing, even if
	 * the next patch has begun. Interrupts are off, and write_cr0() would refuse to clear WP.
	 */
	cr0 = read_cr0();
	asm volatile("mov %1, %%cr0; lock orb $0, %0; mov %2, %%cr0"
		     : "+m"(*instruction)
		     : "r"(cr0 & ~X86_CR0_WP), "r"(cr0)
		     : "cc", "memory");

	/* Nothing in the lab plants a lasting int3 that an earlier handler would not have taken. */
	pr_info_ratelimited("retrying a stale int3 at %pS\n", instruction);
	regs->ip = (unsigned long)instruction;
	return NOTIFY_STOP;
}

static struct notifier_block notifier = { .notifier_call = retry_stale_int3, .priority = INT_MIN };

static int __init stale_int3_init(void)
{
	return register_die_notifier(&notifier);
}
module_init(stale_int3_init);

MODULE_DESCRIPTION("Retry an int3 that exists only in the emulator's translation cache");
MODULE_LICENSE("GPL");
