//! Shares one large job among the cores, without ever waiting for a core that is busy elsewhere.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::Owned;
use crate::Result;

/// Memory bandwidth is spent before more threads than this would help.
pub const MOST_THREADS: usize = 4;
/// Decoding is bound by the cores.
const MOST_DECODERS: usize = 32;
/// Waking a thread costs as much as a few tasks.
pub const FEWEST_TASKS: usize = 8;

/// This process's pool, which is `None` on a single core.
static POOL: Mutex<Option<Owned<Option<Arc<ThreadPool>>>>> = Mutex::new(None);

/// Gives none while another thread is looking: after a fork, that thread may not exist.
fn helpers() -> Option<Arc<ThreadPool>> {
    let mut pool = POOL.try_lock().ok()?;
    if pool.as_ref().and_then(Owned::get).is_none() {
        let count = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_DECODERS) - 1;
        let builder = ThreadPoolBuilder::new().num_threads(count).thread_name(|_| "rollstore-copy".into());
        *pool = Some(Owned::new((count > 0).then(|| builder.build().ok()).flatten().map(Arc::new)));
    }
    pool.as_ref()?.get()?.clone()
}

struct Job {
    task: *const (dyn Fn(usize) + Sync),
    count: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    /// A task's panic, for the calling thread to raise. On a helper it would abort the process.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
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
            // SAFETY: `run` does not return or unwind while a claimed task is unfinished.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.task)(index) })) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
            self.finished.fetch_add(1, Ordering::Release);
        }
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

/// Calls `task` with each item, and returns the first error. The calling thread does any that no helper has started.
pub fn try_each<T: Send>(items: impl Iterator<Item = T>, task: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    try_at_least(FEWEST_TASKS, items, task)
}

/// As `try_each`, for tasks of which even two are worth a thread.
pub fn try_each_long<T: Send>(items: impl Iterator<Item = T>, task: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    try_at_least(2, items, task)
}

fn try_at_least<T: Send>(
    fewest: usize,
    items: impl Iterator<Item = T>,
    task: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let slots: Vec<_> = items.map(|item| Mutex::new((Some(item), Ok(())))).collect();
    share(fewest, || {}, slots.len(), &|index| {
        let (item, outcome) = &mut *slots[index].lock().unwrap_or_else(PoisonError::into_inner);
        *outcome = item.take().map_or(Ok(()), &task);
    });
    slots.into_iter().try_for_each(|slot| slot.into_inner().unwrap_or_else(PoisonError::into_inner).1)
}

/// Calls `task` with each number below `count`. This thread does `own` first, while the helpers start on the tasks.
pub fn run_beside(own: impl FnOnce(), count: usize, task: &(dyn Fn(usize) + Sync)) {
    share(FEWEST_TASKS, own, count, task);
}

/// `FEWEST_TASKS` as `fewest` means that they are copies, which get no more than `MOST_THREADS`.
fn share(fewest: usize, own: impl FnOnce(), count: usize, task: &(dyn Fn(usize) + Sync)) {
    let Some(pool) = (count >= fewest).then(helpers).flatten() else {
        own();
        return (0..count).for_each(task);
    };
    // SAFETY: only the lifetime changes. A helper that comes late finds nothing to claim, and never calls the task.
    let task = unsafe { std::mem::transmute::<&(dyn Fn(usize) + Sync), *const (dyn Fn(usize) + Sync)>(task) };
    let job = Arc::new(Job { task, count, claimed: 0.into(), finished: 0.into(), panic: Mutex::default() });
    let join = Join(&job);
    let most = if fewest == FEWEST_TASKS { MOST_THREADS } else { count };
    for _ in 0..pool.current_num_threads().min(most - 1) {
        let job = job.clone();
        pool.spawn(move || job.work());
    }
    own();
    job.work();
    drop(join);
    let panic = job.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some(panic) = panic {
        resume_unwind(panic);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_on_any_thread_reaches_the_caller() {
        let task = |_| {
            std::thread::sleep(std::time::Duration::from_millis(5));
            panic!("on purpose")
        };
        assert!(catch_unwind(|| try_each(0..32, task)).is_err());
        assert!(try_each(0..32, |_| Ok(())).is_ok());
    }
}
