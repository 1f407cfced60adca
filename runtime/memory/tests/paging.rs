//! Snapshots, offload and sharing, against a plain copy of what RAM should hold.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, mpsc};

use pvisor_memory::{Error, GuestRam, PAGE_SIZE, Pager, Pool};

const PAGES: u64 = 2048;
const RANGES: &[Range<u64>] = std::slice::from_ref(&(0..PAGES * PAGE_SIZE));

/// Each page holds what its number in `wanted` gives: zeros for 0, and anything for none.
struct Guest {
    ram: Arc<GuestRam>,
    wanted: Vec<Option<u64>>,
}

fn content(number: u64) -> Vec<u8> {
    let mut page = vec![0; PAGE_SIZE as usize];
    if number != 0 {
        fastrand::Rng::with_seed(number).fill(&mut page[..512]);
    }
    page
}

impl Guest {
    fn new(ram: GuestRam) -> Self {
        Self { ram: Arc::new(ram), wanted: vec![Some(0); PAGES as usize] }
    }

    /// With its first `pages` filled.
    fn filled(pages: u64) -> Self {
        let mut guest = Self::new(GuestRam::anonymous(RANGES).unwrap());
        (0..pages).for_each(|page| guest.write(page, page + 1));
        guest
    }

    fn from_template() -> Self {
        let (first, file) = (Self::filled(700), tempfile::tempfile().unwrap());
        let base = first.ram.write_base(&file).unwrap();
        Self { ram: Arc::new(GuestRam::over_base(RANGES, &file, &base).unwrap()), ..first }
    }

    fn write(&mut self, page: u64, number: u64) {
        self.ram.slice(page * PAGE_SIZE, PAGE_SIZE).unwrap().copy_from(&content(number));
        self.wanted[page as usize] = Some(number);
    }

    fn check(&self, pages: Range<u64>) {
        let mut found = vec![0; PAGE_SIZE as usize];
        for page in pages {
            self.ram.slice(page * PAGE_SIZE, PAGE_SIZE).unwrap().copy_to(&mut found);
            assert!(self.wanted[page as usize].is_none_or(|n| found == content(n)), "page {page}");
        }
    }

    fn pager(&self, store: &File, pool: Option<Pool>, lazy: bool) -> Pager {
        let lost = |error: &Error| panic!("{error}");
        let pager =
            Pager::new(self.ram.clone(), store.try_clone().unwrap(), pool, lazy, lost).unwrap();
        assert_eq!(pager.is_lazy(), lazy, "this takes root, or access to /dev/userfaultfd");
        pager
    }

    fn churn(&mut self, random: &mut fastrand::Rng) {
        for _ in 0..random.u32(..20) {
            let start = random.u64(..PAGES);
            let pages = start..PAGES.min(start + random.u64(1..40));
            match random.u32(..5) {
                0 => {
                    let len = (pages.end - start) * PAGE_SIZE;
                    self.ram.discard(start * PAGE_SIZE, len).unwrap();
                    self.wanted[start as usize..pages.end as usize].fill(None);
                }
                1 => pages.for_each(|page| self.write(page, 0)),
                2 => pages.for_each(|page| self.write(page, random.u64(1..))),
                // What another guest is likely to hold too.
                3 => pages.for_each(|page| self.write(page, page + 1)),
                _ => self.check(pages),
            }
        }
    }

    fn through_a_checkpoint(&self) -> Self {
        let (file, ram) = (tempfile::tempfile().unwrap(), GuestRam::anonymous(RANGES).unwrap());
        ram.load(&file, &self.ram.save(&file, &|| true).unwrap()).unwrap();
        Self { ram: Arc::new(ram), wanted: self.wanted.clone() }
    }
}

impl Guest {
    /// Returns a child, and how many bytes the fork has written.
    fn fork(&self) -> (Self, u64) {
        let file = tempfile::tempfile().unwrap();
        let (layers, layout) = self.ram.branch(file.try_clone().unwrap(), &|| true).unwrap();
        assert!(layers.len() <= 16 && self.ram.resident().unwrap() == 0);
        let ram = Arc::new(GuestRam::over_layers(RANGES, &layers, &layout).unwrap());
        (Self { ram, wanted: self.wanted.clone() }, file.metadata().unwrap().blocks() * 512)
    }
}

fn offload(pager: &Pager) {
    pager.evict(pager.prepare(&|| true).unwrap(), &|| true).unwrap();
}

/// Two guests change their memory at random, also in the middle of an offload.
fn endure(new: fn() -> Guest, lazy: bool, shares: bool) {
    let (dir, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(7));
    let mut guests = ["a", "b"].map(|name| {
        let (guest, pool) = (new(), shares.then(|| Pool::join(dir.path(), name).unwrap()));
        (guest.pager(&tempfile::tempfile().unwrap(), pool, lazy), guest)
    });
    for round in 0..60 {
        let (pager, guest) = &mut guests[round % 2];
        guest.churn(&mut random);
        let draft = pager.prepare(&|| true).unwrap();
        guest.churn(&mut random);
        pager.evict(draft, &|| true).unwrap();
        assert_eq!(guest.ram.resident().unwrap(), 0);
        if round % 7 == 0 {
            guest.through_a_checkpoint().check(0..PAGES);
        }
        match random.u32(..3) {
            0 if lazy => {}
            1 if lazy => pager.rouse(),
            _ => pager.restore().unwrap(),
        }
    }
    guests.iter().for_each(|(_, guest)| guest.check(0..PAGES));
}

/// Guests fork, change their memory, are offloaded and end, at random.
fn endure_forks(lazy: bool) {
    let mut random = fastrand::Rng::with_seed(11);
    let member = |guest: Guest| (guest.pager(&tempfile::tempfile().unwrap(), None, lazy), guest);
    let mut family = vec![member(Guest::from_template())];
    for _ in 0..120 {
        let place = random.usize(family.len().saturating_sub(2)..family.len());
        let (pager, guest) = &mut family[place];
        guest.churn(&mut random);
        if random.bool() {
            offload(pager);
        }
        // One that is cut short must change nothing.
        let steps = std::cell::Cell::new(random.u32(..4));
        let go_on = || steps.replace(steps.get().saturating_sub(1)) > 0;
        let _ = guest.ram.branch(tempfile::tempfile().unwrap(), &go_on);
        let (child, _) = guest.fork();
        assert_eq!(pager.paging().offloaded, 0);
        family.push(member(child));
        if family.len() > 4 {
            family.remove(random.usize(..4)).1.check(0..PAGES);
        }
    }
    family.iter().for_each(|(_, guest)| guest.through_a_checkpoint().check(0..PAGES));
}

#[test]
fn random_forks_lose_nothing() {
    endure_forks(false);
}

#[test]
#[ignore = "needs userfaultfd"]
fn random_forks_of_lazily_offloaded_guests_lose_nothing() {
    endure_forks(true);
}

#[test]
fn a_second_fork_writes_only_what_has_changed() {
    let mut parent = Guest::filled(1024);
    let (first, written) = parent.fork();
    assert!(written >= 1024 * PAGE_SIZE);
    parent.write(77, 1 << 40);
    let (second, written) = parent.fork();
    assert_eq!(written, 16 * PAGE_SIZE);
    [parent, first, second].iter().for_each(|guest| guest.check(0..PAGES));
}

#[test]
fn a_later_checkpoint_stores_only_what_has_changed_and_keeps_only_the_parts_that_it_needs() {
    let (mut guest, mut parts, mut index) = (Guest::filled(64), Vec::<File>::new(), None);
    let mut sizes = Vec::new();
    for changed in [0..0, 3..4, 20..21, 3..4] {
        changed.for_each(|page| {
            guest.write(page, fastrand::Rng::with_seed(sizes.len() as u64).u64(1..))
        });
        let file = tempfile::tempfile().unwrap();
        let (next, kept) = guest.ram.save_since(index.as_ref(), &file, &|| true).unwrap();
        sizes.push((file.metadata().unwrap().len() / 8000, next.parts()));
        let kept = kept.iter().map(|&part| parts[usize::from(part)].try_clone().unwrap());
        parts = [file].into_iter().chain(kept).collect();
        let ram = Arc::new(GuestRam::anonymous(RANGES).unwrap());
        ram.load_parts(&parts, &next).unwrap();
        Guest { ram, wanted: guest.wanted.clone() }.check(0..PAGES);
        index = Some(next);
    }
    // A chunk takes a little over 8,000 bytes.
    assert_eq!(sizes, [(4, 1), (1, 2), (1, 3), (1, 3)]);
}

#[test]
fn random_eager_offloads_lose_nothing() {
    endure(|| Guest::new(GuestRam::shared(RANGES).unwrap()), false, false);
    endure(Guest::from_template, false, true);
}

#[test]
#[ignore = "needs userfaultfd"]
fn random_lazy_offloads_lose_nothing() {
    endure(Guest::from_template, true, false);
    endure(Guest::from_template, true, true);
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_dozing_guest_gets_single_pages_and_a_woken_one_its_working_set() {
    let guest = Guest::filled(1024);
    let pager = guest.pager(&tempfile::tempfile().unwrap(), None, true);
    let back = || 1024 - pager.paging().offloaded / PAGE_SIZE;
    offload(&pager);
    guest.check(100..101);
    guest.check(900..901);
    assert_eq!((back(), pager.is_asleep()), (2, true));

    offload(&pager);
    pager.rouse();
    while pager.paging().wake_seconds.is_none() {
        std::thread::yield_now();
    }
    assert_eq!((back(), pager.paging().faults, pager.paging().wakes), (32, 2, 1));
}

#[test]
fn a_footprint_copies_the_pages_that_an_earlier_guest_wrote_and_changes_none() {
    let (mut earlier, later) = (Guest::from_template(), Guest::from_template());
    [3, 4, 600].into_iter().for_each(|page| earlier.write(page, 1 << 40));
    earlier.check(300..301);

    let used = later.ram.populate(&earlier.ram.footprint().unwrap());
    let is_used = |page: u64| used.iter().any(|span| span.contains(&(page * PAGE_SIZE)));
    assert_eq!([3, 300, 600, 1500].map(is_used), [true, true, true, false]);
    assert_eq!(later.ram.resident().unwrap(), 3 * PAGE_SIZE);
    later.check(0..PAGES);
}

#[test]
fn free_memory_near_a_footprint_comes_in_small_pages() {
    let (mut earlier, mut later) = (Guest::from_template(), Guest::from_template());
    earlier.write(PAGES - 600, 1 << 40);
    later.ram.populate(&earlier.ram.footprint().unwrap());
    later.write(PAGES - 1, 1 << 40);
    assert_eq!(later.ram.resident().unwrap(), PAGE_SIZE);
}

#[test]
fn a_second_offload_writes_only_what_has_changed() {
    let (mut guest, store) = (Guest::filled(1024), tempfile::tempfile().unwrap());
    let pager = guest.pager(&store, None, false);
    offload(&pager);
    let first = pager.paging();
    assert_eq!(first.offloaded, 1024 * PAGE_SIZE);
    assert!(first.stored < first.offloaded / 4, "{first:?}");
    for number in 1..20 {
        pager.restore().unwrap();
        guest.write(77, number << 32);
        offload(&pager);
        assert_eq!(pager.paging().written, first.written + number * PAGE_SIZE);
    }
    assert_eq!(store.metadata().unwrap().len(), first.stored + PAGE_SIZE);
}

#[test]
fn the_store_gives_back_the_blocks_of_pages_that_the_guest_no_longer_has() {
    let (mut guest, store) = (Guest::filled(PAGES), tempfile::tempfile().unwrap());
    let pager = guest.pager(&store, None, false);
    offload(&pager);
    let full = store.metadata().unwrap().blocks();
    pager.restore().unwrap();
    (PAGES / 8..PAGES).for_each(|page| guest.write(page, 0));
    offload(&pager);
    assert_eq!(store.metadata().unwrap().blocks(), full / 8);
    pager.restore().unwrap();
    guest.check(0..PAGES);
}

#[test]
fn an_offload_that_is_interrupted_or_cannot_write_discards_nothing() {
    let guest = Guest::filled(1024);
    let pager = guest.pager(&File::options().write(true).open("/dev/full").unwrap(), None, false);
    assert!(matches!(pager.prepare(&|| false), Err(Error::Interrupted | Error::Host { .. })));
    let error = pager.prepare(&|| true).err().unwrap().to_string();
    assert!(error.contains("No space left"), "{error}");
    assert_eq!((pager.paging().stored, pager.is_asleep()), (0, false));
    guest.check(0..PAGES);
}

#[test]
fn a_damaged_page_is_reported_and_never_handed_over() {
    let (guest, store) = (Guest::filled(16), tempfile::tempfile().unwrap());
    let (report, reports) = mpsc::channel();
    let lost = move |error: &Error| report.send(error.to_string()).unwrap();
    let pager =
        Pager::new(guest.ram.clone(), store.try_clone().unwrap(), None, false, lost).unwrap();
    offload(&pager);
    store.write_all_at(b"rot", 300).unwrap();

    assert!(matches!(pager.restore(), Err(Error::Damaged { .. })));
    assert!(reports.recv().unwrap().contains("a page fails its checksum"));
    assert_eq!(guest.ram.resident().unwrap(), 0);
}

#[test]
fn identical_pages_are_shared_until_written_and_the_pool_goes_with_its_last_member() {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join("group");
    let [(first, mut a), (second, b)] = ["a", "b"].map(|name| {
        let (guest, pool) = (Guest::filled(512), Pool::join(&dir, name).unwrap());
        (guest.pager(&tempfile::tempfile().unwrap(), Some(pool), false), guest)
    });
    for pager in [&first, &second, &first] {
        offload(pager);
        pager.restore().unwrap();
    }
    let shared = |guest: &Guest| guest.ram.usage().unwrap().shared / PAGE_SIZE;
    assert_eq!((shared(&a), shared(&b), first.paging().stored), (512, 512, 0));

    a.write(5, 1 << 40);
    assert_eq!((shared(&a), shared(&b)), (511, 512));
    a.check(0..PAGES);
    drop(first);
    Pool::leave(&dir, "a").unwrap();
    b.check(0..PAGES);
    assert!(dir.exists());
    drop(second);
    Pool::leave(&dir, "b").unwrap();
    assert!(!dir.exists());
}

#[test]
fn a_damaged_page_of_the_pool_is_reported_and_never_handed_over() {
    let (dir, (report, reports)) = (tempfile::tempdir().unwrap(), mpsc::channel());
    let [(first, _), (second, b)] = ["a", "b"].map(|name| {
        let (guest, pool, report) =
            (Guest::filled(16), Pool::join(dir.path(), name).unwrap(), report.clone());
        let lost = move |error: &Error| report.send(error.to_string()).unwrap();
        (
            Pager::new(guest.ram.clone(), tempfile::tempfile().unwrap(), Some(pool), false, lost)
                .unwrap(),
            guest,
        )
    });
    // The second time it has the pool mapped already.
    offload(&first);
    offload(&second);
    second.restore().unwrap();
    offload(&second);
    File::options()
        .write(true)
        .open(dir.path().join("pages"))
        .unwrap()
        .write_all_at(b"rot", 9000)
        .unwrap();

    assert!(matches!(second.restore(), Err(Error::Damaged { .. })));
    assert!(reports.recv().unwrap().contains("pool fails its checksum"));
    assert_eq!(b.ram.usage().unwrap(), pvisor_memory::Usage { private: 0, shared: 0 });
}

#[test]
fn a_checkpoints_memory_of_format_1_opens_whole() {
    let open =
        |name| File::open(format!("{}/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let ram = GuestRam::anonymous(RANGES).unwrap();
    ram.load(&open("memory-1.img"), &ciborium::from_reader(open("index-1.cbor")).unwrap()).unwrap();
    let mut found = vec![0u8; PAGE_SIZE as usize];
    for page in 0..PAGES {
        ram.slice(page * PAGE_SIZE, PAGE_SIZE).unwrap().copy_to(&mut found);
        let wanted = [0, 1, 5, 40, 2047].contains(&page).then(|| format!("page {page}"));
        assert_eq!(
            String::from_utf8_lossy(&found).trim_end_matches('\0'),
            wanted.unwrap_or_default()
        );
    }

    let later = ciborium::from_reader(open("index-1-later.cbor")).unwrap();
    let ram = GuestRam::anonymous(RANGES).unwrap();
    ram.load_parts(&["memory-1-later.img", "memory-1.img"].map(open), &later).unwrap();
    for (page, wanted) in [(5, "page 5"), (40, "changed"), (2047, "page 2047")] {
        ram.slice(page * PAGE_SIZE, PAGE_SIZE).unwrap().copy_to(&mut found);
        assert_eq!(String::from_utf8_lossy(&found).trim_end_matches('\0'), wanted);
    }
}
