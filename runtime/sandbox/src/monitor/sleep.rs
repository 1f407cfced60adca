//! Offloading the guest, and keeping it asleep where it cannot run without its memory.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use pvisor_memory::{Pager, Pool};
use pvisor_protocol::{CHORE_PORT, Chore, describe};
use pvisor_vmm::Vm;

use super::exports::Exports;
use super::lock;
use super::save::Deadline;
use crate::container::CGROUP_FILES;
use crate::settings::OffloadSettings;
use crate::{log, sys};

/// A guest that is kept still tells us of its processes' timers, but not of the kernel's own, such
/// as TCP's. So it is woken after this long at most.
const LONGEST_STILL: Duration = Duration::from_secs(300);
/// Longer than the flurry of faults that follows an offload.
const SHORTEST_LOOK: Duration = Duration::from_secs(2);

/// A failure to open them is told at the first offload, which most guests never have.
type Store = Result<(File, Option<Pool>), String>;

pub struct Sleeper {
    pub settings: OffloadSettings,
    /// Until the first offload: the page store, and the sharing group's pool.
    store: Mutex<Option<Store>>,
    /// What to tell whoever asks for an offload.
    pub warning: Option<String>,
    /// Held through an offload, a checkpoint, and the sleep of a guest that is kept still.
    turn: Mutex<()>,
    /// Visits that have begun, and that have ended.
    begun: AtomicU64,
    ended: AtomicU64,
    /// What is reported of a sleeping guest, which asking would wake.
    figures: Mutex<BTreeMap<String, BTreeMap<String, String>>>,
    file_counters: Mutex<Option<serde_json::Value>>,
    /// When a guest that runs without its memory was last looked at, and our CPU time then.
    last_look: Mutex<Option<(Instant, Duration)>>,
}

/// A client's need for the guest or its file servers. While it lasts, the guest is not kept still.
pub struct Visit<'a>(&'a Sleeper);

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, SeqCst);
    }
}

fn cpu_time() -> Duration {
    sys::cpu_time(std::process::id()).unwrap_or_default()
}

pub fn store_warning(dir: &Path) -> Option<String> {
    const RAMFS_MAGIC: i64 = 0x8584_58f6;
    let kind = dir.ancestors().find_map(|dir| rustix::fs::statfs(dir).ok())?.f_type;
    [libc::TMPFS_MAGIC, RAMFS_MAGIC].contains(&kind).then(|| {
        format!("the page store in {dir:?} is on tmpfs, so offload frees little, and the store counts against the memory limit; set `store_dir` to a disk")
    })
}

impl Sleeper {
    /// Opens what it needs of `store_dir`, around `leave`, after which only the pool is in sight.
    pub fn new(
        settings: OffloadSettings,
        member: &str,
        leave: impl FnOnce() -> crate::Result<()>,
    ) -> crate::Result<Self> {
        let (dir, warning) = (&settings.store_dir, store_warning(&settings.store_dir));
        let join = || settings.pool().map(|pool| Pool::join(&pool, member)).transpose();
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            // Without a name it goes with the monitor, however that ends.
            let path = dir.join(format!("store-{member}"));
            let store =
                File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
            std::fs::remove_file(path).and_then(|()| Ok((store, join()?)))
        };
        let opened = open();
        leave()?;
        // The first membership keeps the pool meanwhile, but has a directory that leads outside.
        let store = opened.and_then(|(store, _first)| Ok((store, join()?))).map_err(|error| {
            format!("cannot make a page store in {dir:?}: {}; check `store_dir`", describe(&error))
        });
        let (store, (turn, begun, ended, figures, file_counters, last_look)) =
            (Mutex::new(Some(store)), Default::default());
        Ok(Self { settings, store, warning, turn, begun, ended, figures, file_counters, last_look })
    }

    pub fn visit(&self, vm: &Vm) -> Visit<'_> {
        self.begun.fetch_add(1, SeqCst);
        match vm.pager() {
            Some(pager) if pager.is_lazy() => pager.rouse(),
            Some(_) => vm.nudge(),
            None => {}
        }
        Visit(self)
    }

    /// How many visits there have been, unless one is going on.
    pub fn visits(&self) -> Option<u64> {
        let ended = self.ended.load(SeqCst);
        (self.begun.load(SeqCst) == ended).then_some(ended)
    }

    /// Waits for an offload to end, and keeps the next away.
    pub fn take_turn(&self, _: &Visit<'_>) -> MutexGuard<'_, ()> {
        lock(&self.turn)
    }

    /// A guest can compute on so few pages that no burst of faults shows that it has woken.
    pub fn notice_work(&self, vm: &Vm) {
        let look = &mut *lock(&self.last_look);
        if let Some((since, used)) = look.filter(|(since, _)| since.elapsed() >= SHORTEST_LOOK) {
            *look = Some((Instant::now(), cpu_time()));
            if cpu_time() - used > (since.elapsed() / 4).max(SHORTEST_LOOK / 2) {
                vm.pager().into_iter().for_each(Pager::rouse);
            }
        }
    }

    pub fn last_figures(&self, vm: &Vm, container: &str) -> Option<BTreeMap<String, String>> {
        self.notice_work(vm);
        vm.pager().filter(|pager| pager.is_asleep())?;
        lock(&self.figures).get(container).cloned()
    }

    pub fn file_counters(&self, exports: &Exports) -> serde_json::Value {
        // Locked throughout, so that the servers are not held in between.
        let kept = lock(&self.file_counters);
        kept.clone().unwrap_or_else(|| exports.counters())
    }

    /// Offloads the guest, unless `go_on` says no on the way, and tells `done` how that went. For a
    /// guest that has to be kept still, it returns only once that has woken.
    pub fn offload(
        &self,
        vm: &Vm,
        exports: &Exports,
        go_on: &dyn Fn() -> bool,
        done: impl FnOnce(Result<(), String>),
    ) {
        let is_kept_still =
            || vm.pager().is_some_and(|pager| !pager.is_lazy() && pager.is_asleep());
        let _turn = loop {
            match self.turn.try_lock() {
                Ok(turn) => break turn,
                Err(_) if is_kept_still() => return done(Ok(())),
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        };
        let mut done = Some(done);
        let mut report = |outcome| {
            sys::trim_heap();
            done.take().into_iter().zip([outcome]).for_each(|(done, outcome)| done(outcome));
        };
        let outcome = self.try_offload(vm, exports, go_on, || report(Ok(())));
        *lock(&self.file_counters) = None;
        report(outcome);
    }

    fn try_offload(
        &self,
        vm: &Vm,
        exports: &Exports,
        go_on: &dyn Fn() -> bool,
        asleep: impl FnOnce(),
    ) -> Result<(), String> {
        let deadline = Deadline::after(self.settings.timeout);
        let explain = |error| {
            let text = format!("cannot offload to {:?}: {error}", self.settings.store_dir);
            format!("{}; the guest runs on", deadline.explain(text))
        };
        let pager = self.pager(vm)?;
        // The file cache is most of what guests have in common, and shared it costs little.
        deadline.ask(vm, &Chore::Trim { drop_cache: !self.settings.shared_backing })?;
        let began = Instant::now();
        let draft = pager.prepare(&|| deadline.is_ahead() && go_on()).map_err(explain)?;
        let last_wake = Duration::from_secs_f64(pager.paging().wake_seconds.unwrap_or(0.0));
        let time_to_wake = began.elapsed().max(last_wake);

        let (inputs, surveyed, is_lazy) = (vm.inputs(), Instant::now(), pager.is_lazy());
        let visits = self.visits();
        let cgroup_files = CGROUP_FILES.map(String::from).into();
        let survey = deadline.ask(vm, &Chore::Survey { cgroup_files, timers: !is_lazy })?;
        *lock(&self.figures) = survey.cgroups;
        if !is_lazy {
            *lock(&self.file_counters) = Some(exports.counters());
        }
        let barrier = deadline.barrier(vm)?;
        pager.evict(draft, &|| deadline.is_ahead()).map_err(explain)?;
        if is_lazy {
            *lock(&self.last_look) = Some((Instant::now(), cpu_time()));
            return Ok(());
        }

        asleep();
        let idle_for =
            survey.idle_for.map(|time| time.saturating_sub(time_to_wake + surveyed.elapsed()));
        let limit = idle_for.unwrap_or(LONGEST_STILL).min(LONGEST_STILL);
        let cause = if vm.inputs() != inputs {
            "it had input during the offload"
        } else if visits.is_none() || self.visits() != visits {
            "a command needs it"
        } else if survey.idle_for == Some(Duration::ZERO) {
            "it is at work"
        } else {
            let since = Instant::now();
            let _ = barrier.await_input(limit);
            if since.elapsed() < limit { "a device has something for it" } else { "a timer is due" }
        };
        log::debug(format_args!("waking the guest, because {cause}"));
        if pager.restore().is_err() {
            // The monitor is about to exit with the reason, and the guest must not run before that.
            std::mem::forget(barrier);
        }
        Ok(())
    }

    fn pager<'a>(&self, vm: &'a Vm) -> Result<&'a Pager, String> {
        if let Some(pager) = vm.pager() {
            return Ok(pager);
        }
        let mut kept = lock(&self.store);
        if let Some(Err(reason)) = &*kept {
            return Err(reason.clone());
        }
        let (store, pool) = kept.take().ok_or("its pager could not be started; restart it")??;
        vm.start_pager(store, pool, self.settings.lazy_wake, CHORE_PORT)
            .map_err(|error| error.to_string())
    }
}
