//! Shares one large job among the cores, without ever waiting for a core that is busy elsewhere.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::os;

/// Memory bandwidth is spent before more threads than this would help.
pub const MOST_THREADS: usize = 4;
/// Waking a thread costs as much as a few tasks.
pub const FEWEST_TASKS: usize = 8;

/// The helpers, or none on a single core, with the fork generation that they are of.
type Helpers = (u64, Option<Arc<ThreadPool>>);

/// The helpers of this process, unless another thread is looking. A forked child leaves its parent's untouched.
fn slot() -> Option<MutexGuard<'static, Option<Helpers>>> {
    static HELPERS: Mutex<Option<Helpers>> = Mutex::new(None);
    let mut slot = HELPERS.try_lock().ok()?;
    std::mem::forget(slot.take_if(|(generation, _)| *generation != os::generation()));
    Some(slot)
}

fn helpers() -> Option<Arc<ThreadPool>> {
    let start = || {
        let count = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS) - 1;
        let builder = ThreadPoolBuilder::new().num_threads(count).thread_name(|_| "rollstore-copy".into());
        (os::generation(), (count > 0).then(|| builder.build().ok()).flatten().map(Arc::new))
    };
    slot()?.get_or_insert_with(start).1.clone()
}

/// Lets the helpers end, as a process does that wants to fork. The next large job starts new ones.
pub fn dismiss_helpers() {
    slot().map(|mut slot| slot.take());
}

struct Job {
    task: *const (dyn Fn(usize) + Sync),
    count: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
}

// SAFETY: the task is `Sync`, and is called only while `run` keeps it alive.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    fn work(&self) {
        loop {
            let index = self.claimed.fetch_add(1, Ordering::Relaxed);
            if index >= self.count {
                return;
            }
            let _finish = Finish(self);
            // SAFETY: `run` does not return or unwind while a claimed task is unfinished.
            unsafe { (*self.task)(index) };
        }
    }
}

struct Finish<'a>(&'a Job);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.finished.fetch_add(1, Ordering::Release);
    }
}

/// Stops further claims, and waits for the tasks that were claimed.
struct Join<'a>(&'a Job);

impl Drop for Join<'_> {
    fn drop(&mut self) {
        let claimed = self.0.claimed.fetch_add(self.0.count, Ordering::Relaxed).min(self.0.count);
        while self.0.finished.load(Ordering::Acquire) < claimed {
            std::thread::yield_now();
        }
    }
}

/// Calls `task` with each number below `count`. This thread takes whatever the helpers have not got to.
pub fn run(count: usize, task: &(dyn Fn(usize) + Sync)) {
    run_beside(|| {}, count, task);
}

/// As `run`, but this thread does `own` first, while the helpers start on the tasks.
pub fn run_beside(own: impl FnOnce(), count: usize, task: &(dyn Fn(usize) + Sync)) {
    let Some(pool) = (count >= FEWEST_TASKS).then(helpers).flatten() else {
        own();
        return (0..count).for_each(task);
    };
    // SAFETY: only the lifetime changes. A helper that comes late finds nothing to claim, and never calls the task.
    let task = unsafe { std::mem::transmute::<&(dyn Fn(usize) + Sync), *const (dyn Fn(usize) + Sync)>(task) };
    let job = Arc::new(Job { task, count, claimed: AtomicUsize::new(0), finished: AtomicUsize::new(0) });
    let _join = Join(&job);
    for _ in 0..pool.current_num_threads() {
        let job = job.clone();
        pool.spawn(move || job.work());
    }
    own();
    job.work();
}
